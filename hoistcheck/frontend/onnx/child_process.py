"""The whole jobs that run in the child process."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hoistcheck.artifacts.interface import ATTRIBUTE
from hoistcheck.frontend.onnx import (
    declarations,
    doubles,
    graphs,
    inference,
    operators,
    ports,
    writing,
)
from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.last_token import keep_last_token
from hoistcheck.frontend.onnx.preparation import prepare, simplify
from hoistcheck.frontend.onnx.reading import find_data_files, read_model
from hoistcheck.frontend.onnx.records import Change, DataFile, Imported, Prepared
from hoistcheck.frontend.onnx.repairs.shapes import StaleShapeError
from hoistcheck.frontend.onnx.repairs.sub_byte import CARRIERS
from hoistcheck.frontend.onnx.translation import Translation
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.lowering import saving
from hoistcheck.support.errors import InputError


def import_file(path: Path, options: OnnxOptions, output: Path) -> Imported:
    """Reads a model and writes it as MLIR."""
    with _reported(path):
        source = read_model(path)
        names = ports.named_dimensions(source.model)
        nodes = source.model.graph.all_nodes()
        allows_rounding = any(graphs.attribute(node, "accuracy_level", 0) > 1 for node in nodes)
        session = _start(path, source.model, options)
        flags = (_lower if options.prepare else _hand_to_importer)(session, names, output)
    graph = session.model.graph
    return Imported(
        changes=tuple(session.changes),
        warnings=tuple(session.warnings),
        weight_bytes=source.weight_bytes,
        input_names=tuple(str(value.name) for value in graphs.runtime_inputs(graph)),
        output_names=tuple(str(value.name) for value in graph.outputs),
        data_files=source.data_files,
        function=str(graph.name),
        operators={str(node.name): node.op_type for node in graph.all_nodes()},
        dimensions=tuple(inference.dimension_names(session.model)),
        flags=flags,
        allows_rounding=allows_rounding,
    )


def import_cut(
    path: Path,
    options: OnnxOptions,
    fed: Mapping[str, NDArray[Any]],
    wanted: Sequence[str],
    output: Path,
) -> None:
    """Imports a model with other results, whose nodes read further inputs in place of some values.

    Sizes that were dynamic stay so, as a fault may depend on that.
    """
    with _reported(path):
        session = _start(path, read_model(path).model, options)
        model, graph = session.model, session.model.graph
        if options.prepare:
            (translation := Translation(model, options)).lower()
            declarations.adopt(session, translation.forms)
        else:
            inference.infer(model)
        values = {value.name: value for node in graph for value in node.outputs}
        for name, array in fed.items():
            known = values[name].shape
            dims = (
                graphs.dims(values[name])
                if known is not None and len(known) == array.ndim
                else [None] * array.ndim
            )
            twin = ir.val(
                session.value_names.fresh(name), ir.DataType.from_numpy(array.dtype), dims
            )
            graph.inputs.append(twin)
            for node, index in list(values[name].uses()):
                node.replace_input_with(index, twin)
        graph.outputs[:] = [values[name] for name in wanted]
        RemoveUnusedNodesPass()(model)
        (_lower if options.prepare else _hand_to_importer)(session, {}, output)


def _lower(session: Session, names: ports.DimensionNames, output: Path) -> tuple[str, ...]:
    """Lowers a model by the table of operators. Returns the compiler flags that it needs."""
    model, translation = session.model, Translation(session.model, session.options)
    program = translation.lower()
    declarations.adopt(session, translation.forms)
    if simplify(session):
        session.name_after_origins()
        program = Translation(model, session.options).lower()
    interface = ports.describe(model, names, session.options.cache_length)
    saving.save(program, output, {str(model.graph.name): {ATTRIBUTE: interface.to_text()}})
    return saving.flags(program)


def _hand_to_importer(
    session: Session, names: ports.DimensionNames, output: Path
) -> tuple[str, ...]:
    """Gives a model to IREE's own importer as it is."""
    from hoistcheck.frontend.onnx import unsupported
    from hoistcheck.frontend.onnx.importing import write_bytecode

    inference.infer(session.model)
    _warn_of_sub_byte(session)
    unsupported.check(session.model)
    write_bytecode(session.model, ports.describe(session.model, names, None), output)
    return doubles.flags(session.model)


def prepare_file(path: Path, options: OnnxOptions, draft: Path, data: DataFile | None) -> Prepared:
    """Reads and repairs a model, and saves it as ONNX."""
    with _reported(path):
        source = read_model(path)
        session = _start(path, source.model, options)
        untouched = writing.skeleton(session.model)
        prepare(session)
        # Without the inferred shapes, so that a second run writes the very same file.
        result = writing.skeleton(session.model) if session.changes else untouched
        writing.save(result, draft, data)
    return Prepared(tuple(session.changes), tuple(session.warnings))


def list_data_files(path: Path) -> tuple[Path, ...]:
    """Returns the files that hold a model's external data."""
    return find_data_files(path)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    # onnx-ir logs the faults that the checks here turn into errors.
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        yield
    except graphs.MalformedError as error:
        raise InputError(f"{path}: {error}. Correct the model, or export it again.") from None
    except graphs.UnsupportedError as error:
        raise InputError(f"{path}: {error}") from None
    except StaleShapeError as error:
        raise InputError(
            f"{path}: {error}. Correct the stale shape, or leave out --strict to have it replaced."
        ) from None


def _start(path: Path, model: ir.Model, options: OnnxOptions) -> Session:
    names = inference.dimension_names(model)
    if unknown := sorted(options.dims.keys() - names):
        known = (
            f"Its inputs have {', '.join(map(repr, names))}" if names else "Its inputs name none"
        )
        raise InputError(f"{path} has no dimension {unknown[0]!r}. {known}.")
    if huge := [name for name, size in options.dims.items() if not 0 < size < 2**63]:
        raise InputError(f"{path}: dimension {huge[0]!r} needs a size from 1 to 2^63 - 1.")
    if options.cache_length is not None and not 0 < options.cache_length < 2**31:
        raise InputError(f"{path}: --cache-length needs a length from 1 to 2^31 - 1.")
    if options.cache_length is not None and not options.prepare:
        raise InputError(f"{path}: --cache-length changes the model. Leave out --no-prepare.")
    if options.prepare:
        operators.correct_domains(model)
    head = keep_last_token(model) if options.last_token else None
    session = Session(model, options)
    session.changes += [Change("last-token", "logits", head)] if head else []
    if options.dims:
        inference.fix_dimensions(model, options.dims)
        session.changes += (
            Change("dims", n, f"fixed at {s}") for n, s in sorted(options.dims.items())
        )
    return session


def _warn_of_sub_byte(session: Session) -> None:
    value = next((v for v in graphs.values(session.model) if v.dtype in CARRIERS), None)
    if value is not None:
        session.warnings.append(
            f"tensor {value.name!r} is {graphs.type_name(value.dtype)}, which IREE rejects or "
            "misreads. Leave out --no-prepare to have it repaired."
        )
