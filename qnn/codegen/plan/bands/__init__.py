"""Runs chains of tasks a few rows at a time, so that their tensors are never stored whole."""
