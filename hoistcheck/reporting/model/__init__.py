"""Reports, differences and budgets, as data."""
