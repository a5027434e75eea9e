"""Run image models on image files: decoding, preprocessing, and the agreement of two results."""
