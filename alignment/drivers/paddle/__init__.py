"""Training the reference model, and the loop of both Paddle backends."""
