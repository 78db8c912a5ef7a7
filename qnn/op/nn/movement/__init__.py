"""Ops that move, pick or repeat elements of any type."""
