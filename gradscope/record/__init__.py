"""What was observed, as typed plain data."""
