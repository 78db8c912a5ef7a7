"""Elementwise functions, reductions and transforms."""
