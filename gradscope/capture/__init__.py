"""Runs a script and observes it. The only package that imports torch."""
