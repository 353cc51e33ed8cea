"""Findings in, patches out: rules propose candidates, and trials check them."""
