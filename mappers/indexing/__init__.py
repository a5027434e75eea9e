"""Slicing, gathering, scattering and sorting."""
