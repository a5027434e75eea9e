"""Passes that replace what a toolchain rejects or computes incorrectly."""
