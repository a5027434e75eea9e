"""What the builder knows about ONNX operators: schemas, result types, folding, identities and decompositions."""
