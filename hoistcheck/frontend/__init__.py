"""Turns input files into MLIR."""
