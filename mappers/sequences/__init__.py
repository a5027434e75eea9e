"""Operators on LoD tensors, which hold sequences of different lengths."""
