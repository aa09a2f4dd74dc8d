"""Dynamic sizes: following them through a graph, and simplifying their arithmetic."""
