"""Gives kernels of ours to the dispatches of a module that need them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hoistcheck.artifacts import interface
from hoistcheck.gpu import procedures
from hoistcheck.gpu.choosing import is_doubtful, is_lacking, types_in
from hoistcheck.gpu.code import UnservedError
from hoistcheck.gpu.dispatches import DISPATCH, is_tensor
from hoistcheck.gpu.kernels import Kernels, text_of
from hoistcheck.gpu.launching import Launcher
from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.names import describe_location
from hoistcheck.ir.types import element_of
from hoistcheck.ir.walking import DISPATCHES, children, nested_ops
from hoistcheck.toolchain.targets import Gpu


@dataclass(frozen=True)
class Unserved:
    """A dispatch that has a type which the target lacks, and that got no kernel."""

    place: str
    cause: str
    weights: tuple[str, ...]
    """The keys of the stored tensors of such a type that it reads."""


@dataclass
class Served:
    """What became of a module's dispatches."""

    count: int = 0
    """How many got kernels."""
    left: int = 0
    """How many are IREE's still, and were not tried."""
    unserved: list[Unserved] = field(default_factory=list)


def serve(module: Operation, gpu: Gpu, has_failed: Callable[[str], bool]) -> Served:
    """Rewrites a module whose dispatches are formed.

    `has_failed` says whether IREE has failed on the op at some place.
    """
    launcher, served = Launcher(module, gpu), Served()
    functions = [op for op in children(module) if op.name in ("util.func", "util.initializer")]
    ops = [op for function in functions for op in nested_ops(function, skip=DISPATCHES)]
    is_ours = any(map(_is_imported, functions))
    failed = {
        text_of(op)
        for op in ops
        if op.name == DISPATCH and any(has_failed(_place(each)) for each in (op, *children(op)))
    }
    kernels, routines = Kernels(module, gpu, launcher), _rewritten_procedures(module, gpu, served)
    for op in ops:
        if op.name == "flow.dispatch" and (routine := routines.get(procedures.callee_of(op))):
            procedures.redirect(op, gpu, routine, launcher)
            served.count += 1
        elif op.name == DISPATCH:
            types = types_in(op)
            lacking = [each for each in types if is_lacking(each, gpu)]
            is_suspect = bool(failed) and text_of(op) in failed
            if not (lacking or is_suspect or is_doubtful(op, types, gpu, is_ours=is_ours)):
                served.left += 1
                continue
            try:
                kernels.replace(op)
                served.count += 1
            except UnservedError as error:
                if lacking:
                    served.unserved.append(_unserved(op, lacking, str(error), launcher))
    for routine in routines.values():
        routine.erase()
    return served


def _rewritten_procedures(module: Operation, gpu: Gpu, served: Served) -> dict[str, Operation]:
    found = {}
    for name, routine in procedures.procedures_in(module).items():
        try:
            with routine.location:
                procedures.define(module, gpu, routine)
            found[name] = routine
        except UnservedError as error:
            if gpu.is_spirv:
                served.unserved.append(Unserved(_place(routine), f"it needs {error}", ()))
    return found


def _unserved(
    op: Operation, lacking: list[mlir.Type], obstacle: str, launcher: Launcher
) -> Unserved:
    narrow = (each for each in op.operands if is_tensor(each) and element_of(each) in lacking)
    stored = (each for each in map(launcher.stored_value, narrow) if each is not None)
    keys = tuple(filter(None, map(constants.key_of, stored)))
    type_ = next((each for each in lacking if obstacle.endswith(f" {each}")), None)
    cause = f"the target lacks {type_}"
    if type_ is None:
        cause = f"the target lacks {lacking[0]}, and hoistcheck's kernels do not take {obstacle}"
    return Unserved(_place(op), cause, keys)


def _place(op: Operation) -> str:
    return describe_location(op.location)


def _is_imported(function: Operation) -> bool:
    attributes = function.attributes
    return "iree.reflection" in attributes and interface.ATTRIBUTE in mlir.DictAttr(
        attributes["iree.reflection"]
    )
