"""8-bit products that keep long sums in 16 bits, wherever a guard on the activations allows."""
