"""The stages from a model to a plan and a compiled module."""
