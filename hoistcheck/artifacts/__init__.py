"""Readers of compiled modules and parameter archives."""
