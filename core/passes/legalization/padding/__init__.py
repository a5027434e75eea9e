"""Give static shapes to tensors whose dimensions depend on the data, by padding them to an upper bound."""
