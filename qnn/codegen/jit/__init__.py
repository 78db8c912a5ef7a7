"""Runs a `Program` in this process."""
