"""Dynamic sizes: following them through a graph, and replacing the arithmetic that computes them."""
