"""What the top-level names are made of. Import them from `qnn`."""
