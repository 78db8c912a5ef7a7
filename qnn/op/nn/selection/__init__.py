"""Ops that choose elements by their values."""
