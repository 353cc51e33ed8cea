"""Each collector fills its own part of the record."""
