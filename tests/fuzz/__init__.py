"""Feeds damaged files to every reader, and compiles and runs whatever is accepted."""
