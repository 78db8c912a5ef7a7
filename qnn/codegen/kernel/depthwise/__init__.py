"""Depthwise convolutions. A dot step sums neighbouring elements, but these sum across pixels."""
