"""Kernels for microcontrollers with dot instructions."""
