"""Puts the planned kernels into a module, and calls them in place of the ops that they do."""

from collections.abc import Callable, Sequence

from hoistcheck.enforce.packed_weights import PackedWeights
from hoistcheck.expr.indices import Size, atoms, logical_order
from hoistcheck.expr.terms import Argument, Buffer, PushConstant
from hoistcheck.fusion.launches import Kernels, Launch
from hoistcheck.ir import builder, executables, mlir
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Block, Value

_SLACK = 4
"""A kernel that reads whole words may go this many elements past the end of a prepared input."""


def write_kernels(
    kernels: Kernels, weights: PackedWeights, value_of: Callable[[Node, Block], Value]
) -> None:
    """`value_of` returns a tensor or a scalar as a kernel in some block may read it."""
    writer = _Writer(kernels, weights, value_of)
    for launch in kernels.launches:
        weights.add(launch)
        with mlir.InsertionPoint(launch.ops[-1].handle), launch.origin.handle.location:
            writer.write(launch)


class _Writer:
    """Creates ops at the current insertion point."""

    def __init__(
        self, kernels: Kernels, weights: PackedWeights, value_of: Callable[[Node, Block], Value]
    ) -> None:
        self._tensors, self._shapes = kernels.tensors, kernels.tensors.shapes
        self._weights, self._value_of = weights, value_of
        self._defined: set[str] = set()
        self._results: dict[Buffer | Node, Value] = {}

    def write(self, launch: Launch) -> None:
        shapes, node, output = self._shapes, launch.result, launch.kernel.output
        if not node:
            size = shapes.emit(output.size)
            if isinstance(size, int):
                size += _SLACK
            else:
                size = builder.arithmetic("add", size, builder.index(_SLACK))
            self._results[output] = self._call(launch, [size])
            return
        sizes = [shapes.emit(size) for size in shapes.of(node)]
        if launch.is_permuted:
            order, logical = atoms(launch.order), logical_order(launch.indices)
            stored = self._call(launch, [shapes.emit(axis.size) for axis in order])
            self._results[output] = stored
            # Only an op that is no kernel reads this. IREE fuses it into that, or deletes it.
            element = mlir.Type.parse(output.type)
            init = builder.empty([shapes.emit(axis.size) for axis in logical], element)
            loops = [logical.index(axis) for axis in order]
            result = builder.generic(
                [(stored, loops)], (init, range(len(order))), len(order), lambda given: given[0]
            )
            result = executables.reshaped(result, node.value.type, sizes)
        else:
            result = self._call(launch, sizes, node.value.type)
        node.value.replace_all_uses_with(result)
        self._results[node] = result

    def _call(
        self, launch: Launch, sizes: Sequence[builder.Size], type_: mlir.Type | None = None
    ) -> Value:
        kernel, block = launch.kernel.executable(launch.name), launch.ops[-1].handle.block
        if kernel.name not in self._defined:
            self._defined.add(kernel.name)
            executables.define(self._tensors.graph.module, kernel.text)
        scratch = [(mlir.Type.parse(e.type), self._shapes.emit(e.size)) for e in kernel.results[1:]]
        workload = [self._shapes.emit_value(Size(1, (each,))) for each in kernel.symbols]
        tensors, scalars = (
            [self._operand(each, block) for each in operands]
            for operands in (kernel.inputs, kernel.arguments)
        )
        type_ = type_ or builder.tensor_type(sizes, mlir.Type.parse(launch.kernel.output.type))
        operands = [*tensors, *workload, *scalars]
        return executables.dispatch(kernel.name, workload, operands, type_, sizes, scratch)

    def _operand(self, operand: Buffer | Argument | PushConstant, block: Block) -> Value:
        if isinstance(operand, PushConstant):
            return builder.parsed_constant(operand.text, operand.type)
        if isinstance(operand, Buffer) and operand in self._weights:
            return self._weights.load(operand)
        if isinstance(operand, Buffer) and operand in self._results:
            return self._results[operand]
        node = self._tensors.nodes[operand]
        value = self._results[node] if node in self._results else self._value_of(node, block)
        if isinstance(operand, Argument) and node.type.element == "index":
            return builder.from_index(value, mlir.Type.parse(operand.type))
        return value
