"""The project's own Paddle model and optimizer, for what only PaddleFleet can build. See docs/paddle.md."""
