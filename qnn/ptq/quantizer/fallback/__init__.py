"""Which ops get more than 8 bits: a few unasked, or as many as a bound on the error needs."""
