"""The arithmetic of LiteRT's and tflite-micro's reference kernels."""
