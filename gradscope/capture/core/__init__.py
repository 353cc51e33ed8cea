"""Time, stamps, and the state that all parts share."""
