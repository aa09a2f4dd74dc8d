"""Loading a compiled module and calling it. It imports only NumPy and IREE's runtime."""
