"""Explains a build's time and scratch by the layers of its source."""
