"""Policies, and the plans that they make. Nothing here sees MLIR."""
