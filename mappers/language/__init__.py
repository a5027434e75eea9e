"""Attention, position encodings and sequence decoding."""
