"""A constant tensor as a term over the tensors that a module stores.

The methods that fuse a weight, gather from it or widen it in slices all start from this.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, atoms, logical_order, new_indices
from hoistcheck.expr.terms import Argument, Buffer, Load, Term, loads_in
from hoistcheck.ir.graph import Node
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import is_view


@dataclass(frozen=True)
class Formula:
    """A tensor's element, given its position along the axes of each dimension."""

    dims: tuple[Axes, ...]
    term: Term
    nodes: Mapping[Buffer | Argument, Node]

    @property
    def loads(self) -> list[Load]:
        """Each reads the whole of a tensor, in some order of the axes."""
        return loads_in(self.term)[::-1]

    def whole_dims(self, load: Load) -> list[int] | None:
        """Returns the dimensions that index a load, in its order, unless it cuts across them."""
        rest, found = axes_of(load), []
        starts = {dim[0]: number for number, dim in enumerate(self.dims) if dim}
        while rest:
            number = starts.get(rest[0])
            if number is None or rest[: len(self.dims[number])] != self.dims[number]:
                return None
            found.append(number)
            rest = rest[len(self.dims[number]) :]
        return found


def axes_of(load: Load) -> Axes:
    """Returns the axes of one of a formula's loads, outermost first."""
    return atoms(load.offset.as_axes() or ())


def formula_of(tensors: Tensors, node: Node, is_leaf: Callable[[Node], bool]) -> Formula | None:
    """Reads through elementwise ops, reshapes, transposes and packs, as far as the leaves.

    Returns None if the value's last op is none of those, or if the chain cannot be followed.
    """

    def stops(each: Node) -> bool:
        op = each.op
        if not op or is_leaf(each) or op.name in ("tensor.pad", "tensor.extract_slice"):
            return True
        return not is_view(op) and not tensors.is_elementwise(op)

    if not node.type.is_static or not node.type.elements or stops(node):
        return None
    indices = new_indices(tensors.shapes.of(node))
    try:
        term = Reader(tensors, lambda *_: True, stops=stops).element(node, indices)
    except UnsupportedError:
        return None
    for load in loads_in(term):
        source, axes = tensors.nodes[load.buffer], load.offset.as_axes()
        if axes is None or not load.is_whole or (axes and not stops(source)):
            return None
    return Formula(tuple(logical_order((index,)) for index in indices), term, tensors.nodes)
