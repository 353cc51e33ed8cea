"""Observes a program and states facts about it. The only package that imports torch."""
