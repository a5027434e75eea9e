"""Read a saved Paddle model into a `Program`."""
