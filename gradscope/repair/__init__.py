"""Findings in, patches out: rules propose candidates, and trials prove or refute them."""
