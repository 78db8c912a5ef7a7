"""Attention as one kernel, which holds the scores of only a few queries and keys at a time."""
