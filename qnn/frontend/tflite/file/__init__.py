"""Reads the file: its structure, its inputs and its constants."""
