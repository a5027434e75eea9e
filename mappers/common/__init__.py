"""Helpers for several operator families. They register no mapper."""
