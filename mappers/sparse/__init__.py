"""Sparse COO tensors, as point-cloud detectors use them."""
