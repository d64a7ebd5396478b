"""The public functions: they check the arguments, normalise them, and bind a primitive."""
