"""Tensor operations as linalg, written once for every model format.

A front end calls these functions as it would NumPy's, inside `program.writing`. Each function is
also its operation's size rule: it works out the sizes of its result, and requires what must hold of
its operands. A requirement that cannot be proved becomes a check in the call.
"""
