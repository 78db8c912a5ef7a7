"""The arithmetic of other runtimes, one folder for each."""
