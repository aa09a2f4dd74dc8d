"""The model cache: NAME.onnx and its inputs, NAME.npz, built on first use.

A model enters the cache only if onnxruntime finds its outputs close to its float original's.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from bench.models.catalog import MODELS
from bench.models.originals import Feed
from hoistcheck.support.errors import CheckError, InputError, ToolError
from hoistcheck.support.files import atomic_output

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchModel:
    """A built model. `inputs` is an .npz keyed by input name, in the model's input order."""

    name: str
    path: Path
    dims: dict[str, int]
    inputs: Path
    weight_bytes: int


def get(name: str) -> BenchModel:
    """Returns the model called `name`, building it unless the cache has it."""
    if name not in MODELS:
        raise InputError(f"{name!r} is not a benchmark model. Choose from {', '.join(MODELS)}.")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hoistcheck-bench")
    path, inputs = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not (path.exists() and inputs.exists()):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _build(name, path, inputs)
        except ImportError as error:
            raise ToolError(
                f"cannot build {path}: {error}. Run `pip install -e '.[bench]'`."
            ) from None
        except OSError as error:
            raise ToolError(
                f"cannot build {path}: {error}. Check the folder and your access to Hugging Face."
            ) from None
    return BenchModel(name, path, dict(MODELS[name].dims), inputs, _weight_bytes(path))


def _build(name: str, path: Path, inputs: Path) -> None:
    recipe = MODELS[name]
    _log.info("building %s: %s", name, recipe.description)
    original = recipe.original()
    model = recipe.store(original)
    onnx.checker.check_model(model)
    feed = {value.name: original.samples[0][value.name] for value in model.graph.input}
    correlation = np.corrcoef(_run(original.model, feed), _run(model, feed))[0, 1]
    summary = f"{name}: correlation with the float original's outputs is {correlation:.4f}"
    if not correlation >= recipe.min_correlation:
        raise CheckError(f"{summary}, under {recipe.min_correlation}. Check its recipe.")
    _log.info("%s", summary)
    with atomic_output(inputs) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **feed)
    with atomic_output(path) as draft:
        draft.write_bytes(model.SerializeToString())


def _run(model: onnx.ModelProto, feed: Feed) -> NDArray[np.float32]:
    """Runs the graph as written: onnxruntime's fusions would quantize activations as well."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return np.concatenate([output.ravel() for output in session.run(None, feed)])


def _weight_bytes(path: Path) -> int:
    """Counts initializers and Constant nodes, with sub-byte elements packed."""
    graph = ir.load(path).graph
    values = [*graph.initializers.values()]
    values += [node.outputs[0] for node in graph.all_nodes() if node.op_type == "Constant"]
    tensors = map(ir.convenience.get_const_tensor, values)
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
