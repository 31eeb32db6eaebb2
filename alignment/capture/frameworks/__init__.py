"""What capturing needs from Torch and from Paddle."""
