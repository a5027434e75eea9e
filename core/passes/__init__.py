"""Graph transformations. None changes a model's results beyond floating-point rounding."""
