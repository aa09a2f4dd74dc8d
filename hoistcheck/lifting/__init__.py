"""Reads MLIR as expressions: elements of tensors, their sizes, and which ops are contractions."""
