"""What attention is: its operands, its options, and its formula in plain JAX."""
