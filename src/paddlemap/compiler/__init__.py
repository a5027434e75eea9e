"""An immutable plan of options, target, opsets and passes, and the result of applying it to a model."""
