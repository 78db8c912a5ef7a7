"""What kernels are written with, and the module that holds them."""
