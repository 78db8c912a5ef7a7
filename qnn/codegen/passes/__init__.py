"""Rewrites of primitives, for one target."""
