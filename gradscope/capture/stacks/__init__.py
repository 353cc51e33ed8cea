"""Where in the user's code something happens."""
