"""What the benchmarks share: engines, timing and data."""
