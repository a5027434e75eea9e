"""Analyses, which do not modify the graph."""
