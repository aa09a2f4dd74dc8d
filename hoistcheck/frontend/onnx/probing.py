"""Asks IREE which operators it can compile, by giving it parts of an imported model.

iree-compile stops at its first error, and a crash names no node. So nodes are cut out of the model,
their results becoming inputs, and what is left is compiled again.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.walking import attributes_of, children, nested_ops
from hoistcheck.support import processes
from hoistcheck.support.files import temporary_folder
from hoistcheck.toolchain.compiler import Compiler

DIMENSIONS = "hoistcheck.dimensions"
"""The module attribute that lists the names of the inputs' dynamic dimensions."""

_TENSOR = "!torch.vtensor<"
_HOST = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)
_EXPANDED_BY_IMPORTER = {"MeanVarianceNormalization"}
_ANY_NODE = """
func.func @probe() attributes {{torch.onnx_meta.opset_version = -1 : si64}} {{
  torch.operator {name}() : () -> ()
  return
}}"""
"""In so early an opset no conversion applies, and the pass fails if it has one for the name."""


@dataclass(frozen=True)
class Node:
    """An operator of an imported model."""

    name: str
    operator: str
    inputs: tuple[str, ...]
    """The types of its tensors, such as `f32[2,?]`."""
    outputs: tuple[str, ...]
    position: int
    """Its place in the entry function, or that of the If or Loop that holds it."""


def unknown_operators(names: Iterable[str]) -> set[str]:
    """Returns the operators that IREE has no conversion for, in any form."""
    unknown = set()
    with mlir.Context() as context:
        context.enable_multithreading(False)  # A forked worker has none of MLIR's threads.
        context.enable_multithreading(False)
        for name in set(names) - _EXPANDED_BY_IMPORTER:
            module = mlir.Module.parse(_ANY_NODE.format(name=mlir.StringAttr.get(f"onnx.{name}")))
            try:
                mlir_io.run_passes(module.operation, "func.func(convert-torch-onnx-to-torch)")
            except mlir.MLIRError:
                continue
            unknown.add(name)
    return unknown


def read(imported: Path) -> tuple[list[Node], list[str]]:
    """Returns a model's nodes other than constants, and the names of its dynamic dimensions."""
    with mlir_io.opened(imported) as module:
        nodes = [
            _node(op, position)
            for position, outer in enumerate(children(_entry(module)))
            for op in (outer, *nested_ops(outer))
            if op.name == "torch.operator"
        ]
        names = attributes_of(module).get(DIMENSIONS)
        dimensions = (
            [mlir.StringAttr(each).value for each in mlir.ArrayAttr(names)] if names else []
        )
    return [node for node in nodes if node.operator != "Constant"], dimensions


def compile_without(
    imported: Path, positions: Collection[int], *, whole: bool
) -> processes.Finished:
    """Compiles a model that lacks some nodes: as far as its input conversion, or `whole`."""
    with temporary_folder() as folder:
        part = folder / "part.mlirbc"
        with mlir_io.opened(imported) as module:
            _cut(_entry(module), positions)
            mlir_io.save(module, part)
        words = _HOST if whole else ("--compile-to=input", "--emit-mlir-bytecode")
        return Compiler.find().attempt([str(part), *words, "-o", str(part.with_name("output"))])


def _entry(module: mlir.Operation) -> mlir.Operation:
    functions = (op for op in children(module) if op.name == "func.func")
    return next(op for op in functions if "sym_visibility" not in op.attributes)


def _node(op: mlir.Operation, position: int) -> Node:
    return Node(
        name=op.location.name_str if isinstance(op.location, mlir.NameLoc) else "",
        operator=mlir.StringAttr(op.attributes["name"]).value.removeprefix("onnx."),
        inputs=_types(op.operands),
        outputs=_types(op.results),
        position=position,
    )


def _types(values: Iterable[mlir.Value]) -> tuple[str, ...]:
    """The bindings have no class for Torch's tensor type, which prints as `<[2,?],f32>`."""
    printed = (str(value.type) for value in values if _is_tensor(value))
    parts = (text.removeprefix(_TENSOR)[:-1].rpartition(",") for text in printed)
    return tuple(element + shape for shape, _, element in parts)


def _is_tensor(value: mlir.Value) -> bool:
    return str(value.type).startswith(_TENSOR)


def _cut(function: mlir.Operation, positions: Collection[int]) -> None:
    """Whatever is left unused is returned, or the compiler would drop it unseen."""
    block = function.regions[0].blocks[0]
    *ops, old_return = children(function)
    old_return.erase()
    for position in sorted(positions, reverse=True):
        for result in ops[position].results:
            if any(True for _ in result.uses):
                result.replace_all_uses_with(block.add_argument(result.type, function.location))
        ops[position].erase()
    kept = (op for op in children(function) if op.operands)
    ends = [each for op in kept for each in op.results if _is_tensor(each) and not list(each.uses)]
    with mlir.InsertionPoint(block):
        mlir.Operation.create("func.return", operands=ends)
    types = [each.type for each in block.arguments], [each.type for each in ends]
    function.attributes["function_type"] = mlir.TypeAttr.get(mlir.FunctionType.get(*types))
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]
