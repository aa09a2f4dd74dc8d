"""Vectorized CPU dispatches, as MLIR text. Nothing here reads a model or holds an MLIR handle."""
