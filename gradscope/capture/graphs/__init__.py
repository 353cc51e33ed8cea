"""Walks, describes and keeps autograd graphs."""
