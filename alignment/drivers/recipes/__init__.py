"""What the drivers share that run a library's own training command on the user's recipe."""
