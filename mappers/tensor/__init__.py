"""Creating, reshaping and concatenating tensors."""
