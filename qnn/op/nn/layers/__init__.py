"""Convolutions, products, pools, normalizations and the other layers."""
