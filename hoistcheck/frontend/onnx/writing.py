"""Saving a model as ONNX, with its weights in the file or streamed to a file beside it."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import weights
from hoistcheck.frontend.onnx.reading import all_tensors
from hoistcheck.frontend.onnx.records import DataFile

_ALIGNMENT = 64
_CHUNK = 1 << 25


@dataclass(frozen=True)
class Skeleton:
    """A model's protobuf, and the weights that it only refers to."""

    proto: onnx.ModelProto
    weights: dict[str, weights.Weight]


def skeleton(model: ir.Model) -> Skeleton:
    """Returns a model as it is now, without copying its weights."""
    proto = ir.serde.serialize_model(model)
    stored = {tensor.name for tensor in proto.graph.initializer}
    results = [info for info in proto.graph.value_info if info.name not in stored]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(results)
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    # Before version 4, every initializer had to be an input as well.
    proto.ir_version = max(proto.ir_version, needed, 4)
    return Skeleton(proto, weights.by_location(model))


def save(model: Skeleton, path: Path, data: DataFile | None) -> None:
    """Writes a model, with its weights in `data` if that is given."""
    detached = [
        (tensor, model.weights[tensor.external_data[0].value])
        for tensor in all_tensors(model.proto)
        if tensor.external_data
    ]
    for tensor, _ in detached:
        tensor.ClearField("external_data")
    if data is None:
        for tensor, weight in detached:
            tensor.ClearField("data_location")
            tensor.raw_data = weight.tobytes()
    else:
        with data.draft.open("wb") as file:
            for tensor, weight in detached:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                entries = {"location": data.name, "offset": file.tell(), "length": weight.nbytes}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                _stream(weight.data, file)
    path.write_bytes(model.proto.SerializeToString(deterministic=True))


def _stream(data: weights.Array, file: BinaryIO) -> None:
    """Writes a weight, and lets go of the pages of a mapped one as it goes."""
    owner: Any = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    for start in range(0, data.size, _CHUNK):
        file.write(data[start : start + _CHUNK].data)
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            owner.madvise(mmap.MADV_DONTNEED)
