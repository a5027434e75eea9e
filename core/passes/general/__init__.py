"""Optimizations that are profitable on every runtime."""
