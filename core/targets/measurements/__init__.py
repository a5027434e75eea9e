"""Capability tables, which `scripts/measure_capabilities.py` writes."""
