"""A comparison of two models, as text cells and as an HTML page."""
