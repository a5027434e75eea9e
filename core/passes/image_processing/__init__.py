"""Passes that add an image model's preprocessing and postprocessing to its graph."""
