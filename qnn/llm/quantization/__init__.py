"""Writes a language model as a GGUF file of smaller weights, and measures what that costs."""
