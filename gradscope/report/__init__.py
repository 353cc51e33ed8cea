"""Turns records into the report that every interface shows, under the user's settings."""
