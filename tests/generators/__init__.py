"""Seeded cases of every accepted operator, held to the runtimes of their formats."""
