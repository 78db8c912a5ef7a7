"""Schedules: how the loops of each kind of kernel are arranged."""
