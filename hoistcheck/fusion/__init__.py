"""Decides which kernels a module gets, and which ops each does. Nothing here changes the IR.

`plans` is plain data. The other modules hold MLIR handles.
"""
