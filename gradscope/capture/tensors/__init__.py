"""What happened to each tensor: cuts, writes, and the life of its `.grad`."""
