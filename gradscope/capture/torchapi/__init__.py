"""Torch's private names, and every read of a tensor's values."""
