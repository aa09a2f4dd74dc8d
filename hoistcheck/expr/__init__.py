"""The one form of expression: terms, their indices and ranges, and their values in NumPy."""
