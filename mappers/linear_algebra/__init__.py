"""Matrix multiplication and linear systems."""
