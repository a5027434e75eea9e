"""Operators that Paddle Inference's optimizer writes for a CPU."""
