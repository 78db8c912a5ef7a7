"""The range of each activation, and the type that covers it."""
