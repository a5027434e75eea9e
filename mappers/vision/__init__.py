"""Resampling and rearranging images."""
