"""Builds TFLite files, and checks qnn against LiteRT and tflite-micro."""
