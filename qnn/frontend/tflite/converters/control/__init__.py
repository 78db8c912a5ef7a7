"""Operators that run other graphs, or keep state."""
