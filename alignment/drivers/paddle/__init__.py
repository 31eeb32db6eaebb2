"""The project's own model in `paddle.nn`, and the training loop of both Paddle backends."""
