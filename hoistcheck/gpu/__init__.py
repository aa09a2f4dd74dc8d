"""Kernels of our own for the dispatches that IREE cannot compile for a GPU, or gets wrong.

They are written once dispatches are formed, so they serve every model format and every placement.
Each is scalar code for one thread, in 32-bit arithmetic, over buffers that it reads as words.
"""
