"""Reads the user's source code. What it concludes is inferred, not observed."""
