"""One module for each finding code. `explain` takes an exception, and `find` looks for faults that raise none."""
