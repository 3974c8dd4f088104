"""Building, compiling and driving experiments."""
