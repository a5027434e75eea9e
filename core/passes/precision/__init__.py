"""Passes that change dtypes on request."""
