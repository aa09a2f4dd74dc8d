"""MLIR's Python bindings. They ship no types, so mlir.pyi declares the part that is used here."""

from iree.compiler.ir import *  # noqa: F403
