"""The whole import of a .tflite file, which runs in a child process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hoistcheck.artifacts.interface import ATTRIBUTE, Interface, PortInfo
from hoistcheck.frontend.dimensions import BATCH, Dimension, check_dims
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.tflite import reading
from hoistcheck.frontend.tflite.graph import Entry, Graph, Imported, Tensor
from hoistcheck.frontend.tflite.translation import Translation
from hoistcheck.lowering import saving
from hoistcheck.lowering.program import writing
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.targets import Target

_LARGEST_SIZE = 2**31 - 1


def import_file(path: Path, label: str, options: OnnxOptions, output: Path) -> Imported:
    """Writes a model to `output` as MLIR bytecode with fixed shapes."""
    (model, content), dims = reading.read_model(path, label), options.dims
    with reading.damage_reported(label, content):
        entries = reading.find_entries(model)
        dynamic = [_dynamic_dimensions(model, entry) for entry in entries]
    check_dims(label, dims, [each for found in dynamic for each in found], _LARGEST_SIZE)
    notes = [note for entry in entries for note in fix_sizes(model, entry, dims)]
    with reading.damage_reported(label, content):
        graphs = [reading.read_graph(model, index) for index in range(len(model.subgraphs))]
    flags = write_module(
        graphs, label, options.target, dict(zip(entries, dynamic, strict=True)), output
    )
    names = (entries[0].input_names, entries[0].output_names) if len(entries) == 1 else ((), ())
    operators = {each.name: each.kind for graph in graphs for each in graph.operators}
    is_hybrid = any(map(_is_hybrid, graphs))
    return Imported(*names, tuple(dict.fromkeys(notes)), is_hybrid, flags, operators)


def write_module(
    graphs: list[Graph],
    label: str,
    target: Target,
    entries: Mapping[Entry, list[Dimension]],
    output: Path,
) -> tuple[str, ...]:
    """Each entry comes with the dimensions that were dynamic. Returns the compiler's flags."""
    with writing() as program:
        translation, program.is_for_cpu = Translation(graphs), target.is_cpu
        for entry in entries:
            translation.add_entry(entry)
    if translation.failures:
        raise InputError(_describe_failures(label, translation.failures))
    reflection = {
        entry.function: {ATTRIBUTE: _interface(entry, graphs[entry.subgraph], found).to_text()}
        for entry, found in entries.items()
    }
    saving.save(program, output, reflection)
    return saving.flags(program)


def _dynamic_dimensions(model: Any, entry: Entry) -> list[Dimension]:
    subgraph = model.subgraphs[entry.subgraph]
    ports = zip(subgraph.inputs, entry.input_names, strict=True)
    return [
        Dimension(position, name, axis)
        for position, (port, name) in enumerate(ports)
        for axis, size in enumerate(subgraph.tensors[port].shapeSignature)
        if size < 0
    ]


def fix_sizes(model: Any, entry: Entry, dims: Mapping[str, int]) -> list[str]:
    """Sizes an entry's inputs. Returns a note for each size that the user did not choose."""
    subgraph, notes = model.subgraphs[entry.subgraph], []
    for dimension in _dynamic_dimensions(model, entry):
        shape = subgraph.tensors[subgraph.inputs[dimension.position]].shape
        size = dimension.size_in(dims)
        if size is None and dimension.axis and shape[dimension.axis] <= 1:
            size = -1  # A converter stores 1 for a size that it does not know.
        elif size is None:
            name = dimension.name if dimension.axis else BATCH
            size = shape[dimension.axis] if dimension.axis else 1
            notes.append(f"{name} is dynamic, so compiling for {size}. --dim {name}=N sets it.")
        shape[dimension.axis] = size
    return notes


def _interface(entry: Entry, graph: Graph, dimensions: list[Dimension]) -> Interface:
    names: dict[object, str]
    names = {(each.position, each.axis): each.name if each.axis else BATCH for each in dimensions}

    def port(name: str, tensor: Tensor, position: int | None = None) -> PortInfo:
        dims = tuple(names.get((position, axis)) for axis in range(len(tensor.shape)))
        is_settled = position is not None or all(
            min(each.shape, default=0) >= 0 for each in graph.inputs
        )
        shape = tuple(None if size < 0 else size for size in tensor.shape) if is_settled else None
        dtype = "uint8" if tensor.was_unsigned else tensor.dtype.name
        return PortInfo(name, () if position is None else dims, dtype=dtype, shape=shape)

    inputs = map(port, entry.input_names, graph.inputs, range(len(graph.inputs)))
    return Interface(tuple(inputs), tuple(map(port, entry.output_names, graph.outputs)))


def _describe_failures(label: str, failures: Mapping[str, list[str]]) -> str:
    lines = [f"{label} has operators that cannot be compiled. Export it without them."]
    for what, layers in failures.items():
        more = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
        lines.append(f"  {what}, at {layers[0]!r}{more}")
    return "\n".join(lines)


def _is_hybrid(graph: Graph) -> bool:
    return any(
        any(tensor.data is not None and tensor.quantization for tensor in operator.given)
        and any(tensor.data is None and tensor.dtype.kind == "f" for tensor in operator.given)
        for operator in graph.operators
    )
