"""Attention, and the fused operators around it."""
