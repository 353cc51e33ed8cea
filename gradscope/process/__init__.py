"""Runs a program as Python would, and notices how each of its processes ends. Nothing here imports torch."""
