"""The answer of `gradscope memory`, for a terminal, as JSON and on the page."""
