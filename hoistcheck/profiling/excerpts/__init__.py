"""Excerpts: one weight's part of a model as a small module, with none of the model's data."""

from pathlib import Path

from hoistcheck.ir import mlir, mlir_io
from hoistcheck.profiling.excerpts.made_up import make_up_data
from hoistcheck.profiling.excerpts.shrinking import shrunk_types
from hoistcheck.profiling.excerpts.slicing import slice_weight


def write_excerpt(stage: Path, key: str, *, shrink: bool) -> str | None:
    """Returns the text of an excerpt, or None if this stage of a model does not give a valid one.

    `key` is the weight's identity. The text has no location, so no name from the model.
    """
    with mlir_io.opened(stage) as module:
        excerpt = slice_weight(module, key)
        if excerpt is None:
            return None
        make_up_data(excerpt.operation, shrunk_types(excerpt.operation) if shrink else {})
        try:
            excerpt.operation.verify()
        except mlir.MLIRError:
            return None
        return str(excerpt.operation)
