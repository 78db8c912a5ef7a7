"""Writing graphs to files."""
