"""MLIR's bindings behind typed helpers: reading, writing, walking and building."""
