"""Runs compiled modules, and measures their memory and latency."""
