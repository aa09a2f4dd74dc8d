"""The constant expressions of a module, and what stock IREE does with them.

`records` is plain data. Every other module here holds MLIR handles.
"""
