"""Choices that are made by running the model: tuning, int8 quantization and float16 layer selection."""
