"""Serialize a `Graph` and stream it to a file."""
