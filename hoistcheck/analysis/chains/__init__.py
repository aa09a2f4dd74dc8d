"""A weight's chain as one expression, and the contraction that reads it."""
