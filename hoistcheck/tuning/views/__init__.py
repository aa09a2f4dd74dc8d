"""A result as a table, a CSV file, a page and a policy file."""
