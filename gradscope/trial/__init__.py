"""Runs a program aside for a few iterations, with the user's files kept safe.

A command uses `runner.TrialRunner` and gets a `result.Trial`. The other modules run inside the trial's processes.
"""
