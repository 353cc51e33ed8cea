"""What runs inside a process of `gradscope fix`, so that it leaves the user's files alone and can be compared."""
