"""Puts kernels into a module, and calls them in place of the ops that they do."""

from collections.abc import Sequence

from hoistcheck.expr.indices import Axes, Index, Indices, Size, atoms, logical_order
from hoistcheck.expr.terms import Argument, Buffer, PushConstant
from hoistcheck.ir import builder, executables, mlir
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Value
from hoistcheck.kernels.attention import HELD_ROWS, Attention
from hoistcheck.kernels.contraction import Contraction
from hoistcheck.kernels.executable import Kernel
from hoistcheck.kernels.mapping import Mapping
from hoistcheck.lifting.tensors import Permuted, Tensors
from hoistcheck.methods.packed.packing import Store

_SLACK = 4


class Dispatcher:
    """Creates ops at the current insertion point."""

    def __init__(self, tensors: Tensors, store: Store) -> None:
        self._tensors, self._store = tensors, store
        self._symbols: set[str] = set()
        self._results: dict[Buffer, Value] = {}
        self.replaced: dict[Node, Value] = {}
        self.makers: dict[Node, Contraction | Mapping] = {}
        """The kernel of each replaced tensor that lies in its own order."""

    def prepare(self, kernel: Kernel, output: Buffer) -> None:
        """Calls a kernel whose result only other kernels read, maybe a little past its end."""
        size = self._tensors.shapes.emit(output.size)
        if isinstance(size, int):
            size += _SLACK
        else:
            size = builder.arithmetic("add", size, builder.index(_SLACK))
        self._results[output] = self._call(kernel, [size], output.type)

    def replace(
        self,
        node: Node,
        maker: Contraction | Mapping | Attention,
        name: str,
        indices: Indices,
        order: Axes,
    ) -> None:
        """Calls a kernel that stores the elements of `node`, row-major along `order`."""
        shapes, logical = self._tensors.shapes, logical_order(indices)
        kernel, output = maker.kernel(name), maker.output
        length = self._held_scores(maker) if isinstance(maker, Attention) else 0
        scratch = [(mlir.Type.parse(each.type), length) for each in kernel.scratch]
        order, shape = atoms(order), shapes.of(node)
        sizes = [shapes.emit(size) for size in shape]
        if order == logical:
            result = self._call(kernel, sizes, output.type, node.value.type, scratch)
            if not isinstance(maker, Attention):
                self.makers[node] = maker
        else:
            as_stored = [shapes.emit(axis.size) for axis in order]
            stored = self._call(kernel, as_stored, output.type, None, scratch)
            dims = tuple(atoms(axis for axis, _ in index.steps) for index in indices)
            self._tensors.permuted[node] = Permuted(output, Index.over(order), dims)
            self._results[output] = stored
            # Only an op that is no kernel reads this. IREE fuses it into that, or deletes it.
            element = mlir.Type.parse(output.type)
            init = builder.empty([shapes.emit(axis.size) for axis in logical], element)
            loops = [logical.index(axis) for axis in order]
            result = builder.generic(
                [(stored, loops)], (init, range(len(order))), len(order), lambda given: given[0]
            )
            result = executables.reshaped(result, node.value.type, sizes)
        node.value.replace_all_uses_with(result)
        self.replaced[node] = result
        self._tensors.graph.nodes[result] = node  # A body that captured the tensor now has this.

    def _held_scores(self, attention: Attention) -> builder.Size:
        shapes = self._tensors.shapes
        if rows := attention.rows.static:
            return shapes.emit(attention.length * min(rows, HELD_ROWS))
        most = builder.index(HELD_ROWS)
        held = builder.create("arith.minui", most.type, shapes.emit_value(attention.rows), most)
        return builder.arithmetic("mul", held, shapes.emit_value(attention.length))

    def _call(
        self,
        kernel: Kernel,
        sizes: Sequence[builder.Size],
        element: str,
        type_: mlir.Type | None = None,
        scratch: Sequence[tuple[mlir.Type, builder.Size]] = (),
    ) -> Value:
        if kernel.name not in self._symbols:
            self._symbols.add(kernel.name)
            executables.define(self._tensors.graph.module, kernel.text)
        shapes = self._tensors.shapes
        workload = [shapes.emit_value(Size(1, (each,))) for each in kernel.symbols]
        operands = [
            *map(self._tensor, kernel.inputs),
            *workload,
            *map(self._scalar, kernel.arguments),
        ]
        type_ = type_ or builder.tensor_type(sizes, mlir.Type.parse(element))
        return executables.dispatch(kernel.name, workload, operands, type_, sizes, scratch)

    def _tensor(self, buffer: Buffer) -> Value:
        if buffer in self._store:
            return self._store.load(buffer)
        if buffer in self._results:
            return self._results[buffer]
        node = self._tensors.nodes[buffer]
        return self.replaced.get(node, node.value)

    def _scalar(self, scalar: Argument | PushConstant) -> Value:
        if isinstance(scalar, PushConstant):
            return builder.parsed_constant(scalar.text, scalar.type)
        return self._tensors.nodes[scalar].value
