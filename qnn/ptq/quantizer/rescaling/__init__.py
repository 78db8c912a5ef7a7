"""Changes to the float graph that keep its meaning, and make it lose less to rounding."""
