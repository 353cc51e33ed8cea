"""Runs a program aside for a few iterations, with the user's files kept safe."""
