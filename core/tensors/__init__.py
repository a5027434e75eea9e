"""Dtypes, symbolic dimensions and lazily loaded weights."""
