"""Errors, files, units and processes. Nothing here knows about models."""
