"""Recording, merging and storing what a float graph's tensors hold."""
