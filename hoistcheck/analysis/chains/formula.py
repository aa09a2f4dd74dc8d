"""A chain of elementwise ops, reshapes, transposes and packs, as one expression per element.

Each dimension is a row-major list of axes. A reshape only regroups axes, splitting one where it
must, so a leaf deep in the chain ends up indexed by the same axes as the result. The rewrites that
fuse a weight, gather from it or widen it in slices all start from this form.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from hoistcheck.analysis.chains.decomposition import DEQUANTIZE, Decompositions
from hoistcheck.analysis.stock import hoistability
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Graph, Node
from hoistcheck.ir.loops import Loops
from hoistcheck.ir.mlir import Attribute, Operation, Type, Value
from hoistcheck.ir.walking import (
    attributes_of,
    ops_in,
)

_MOST_OPS = 48
_MOST_SCALAR_OPS = 256


@dataclass(eq=False)
class Axis:
    """A range of indices, longer than 1."""

    size: int
    parts: tuple["Axis", ...] = ()


Axes = tuple[Axis, ...]


def atoms(axes: Iterable[Axis]) -> Axes:
    """Returns the axes with each split one replaced by its parts."""
    return tuple(atom for axis in axes for atom in (atoms(axis.parts) if axis.parts else (axis,)))


@dataclass(frozen=True, eq=False)
class Leaf:
    """An element of a tensor."""

    node: Node
    axes: Axes


@dataclass(frozen=True, eq=False)
class Whole:
    """A scalar, or a table that a look-up reads."""

    node: Node


@dataclass(frozen=True, eq=False)
class Literal:
    attribute: Attribute


@dataclass(frozen=True, eq=False)
class Index:
    axes: Axes


@dataclass(frozen=True, eq=False)
class Apply:
    """A scalar op."""

    name: str
    attributes: dict[str, Attribute]
    operands: tuple["Term", ...]
    type: Type


Term = Leaf | Whole | Literal | Index | Apply


@dataclass(frozen=True)
class Formula:
    """A tensor's element, given its position along the axes of each dimension."""

    dims: tuple[Axes, ...]
    term: Term

    @property
    def leaves(self) -> list[Leaf]:
        return [term for term in subterms(self.term) if isinstance(term, Leaf)]


def subterms(term: Term) -> Iterator[Term]:
    """Yields each part of a term once."""
    seen, pending = {term}, [term]
    while pending:
        term = pending.pop()
        yield term
        for operand in term.operands if isinstance(term, Apply) else ():
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)


def axes_of(term: Term) -> set[Axis]:
    """Returns the axes along which a term varies."""
    return {a for t in subterms(term) if isinstance(t, Leaf | Index) for a in atoms(t.axes)}


def whole_dims(leaf: Leaf, dims: Sequence[Axes]) -> list[int] | None:
    """Returns the dimensions that index a leaf, in its order, unless it cuts across them."""
    rest, found = atoms(leaf.axes), []
    starts = {dim[0]: index for index, dim in enumerate(dims) if dim}
    while rest:
        index = starts.get(rest[0])
        if index is None or index in found or rest[: len(dims[index])] != dims[index]:
            return None
        found.append(index)
        rest = rest[len(dims[index]) :]
    return found


class _NoFormulaError(Exception):
    pass


class Formulas:
    """Derives the formulas of one graph's values."""

    def __init__(self, graph: Graph, is_leaf: Callable[[Node], bool]) -> None:
        self._graph = graph
        self._is_leaf = is_leaf
        self._decompositions = Decompositions(DEQUANTIZE)
        self._terms: dict[tuple[Node, tuple[Axes, ...]], Term] = {}
        self._visits = self._scalar_ops = 0

    def of(self, node: Node) -> Formula | None:
        """Returns a value's formula, or None if its last op has none or the chain is very long."""
        if not node.type.is_tensor or not node.type.is_static or not node.type.elements:
            return None
        self._terms, self._visits, self._scalar_ops = {}, 0, 0
        dims = tuple((Axis(size),) if size > 1 else () for size in node.type.sizes)
        try:
            term = self._term(node, dims)
        except _NoFormulaError:
            return None
        if isinstance(term, Leaf) and term.node is node:
            return None
        return Formula(tuple(map(atoms, dims)), term)

    def _term(self, node: Node, dims: tuple[Axes, ...]) -> Term:
        if (node, dims) not in self._terms:
            self._visits += 1
            if self._visits > _MOST_OPS or not node.type.is_static:
                raise _NoFormulaError
            term = _literal(node) or (None if self._is_leaf(node) else self._expand(node, dims))
            flat = tuple(axis for dim in dims for axis in dim)
            self._terms[node, dims] = term or (
                Leaf(node, flat) if node.type.is_tensor else Whole(node)
            )
        return self._terms[node, dims]

    def _expand(self, node: Node, dims: tuple[Axes, ...]) -> Term | None:
        op = node.op
        if not op or not node.type.is_tensor:
            return None
        if op.name in hoistability.RESHAPES:
            source = op.operands[0]
            return self._term(source, _regroup([a for dim in dims for a in dim], source.type.sizes))
        if op.name == "linalg.pack":
            unpacked = _unpack(op.handle, dims, op.operands[0].type.sizes)
            return self._term(op.operands[0], unpacked) if unpacked else None
        if op.loops:
            return self._apply(op.loops, op.operands, dims)
        if decomposed := self._decompositions.of(op.handle):
            return self._apply(
                decomposed.loops, [op.operands[i] for i in decomposed.operands], dims
            )
        return None

    def _apply(self, loops: Loops, operands: list[Node], dims: tuple[Axes, ...]) -> Term | None:
        steps = ops_in(loops.body)
        if not loops.is_elementwise or any(len(s.regions) or len(s.results) > 1 for s in steps):
            return None
        inputs = list(zip(operands, loops.dims, loops.body.arguments, strict=False))[: loops.inputs]
        uneven = any(
            loop is None and size != 1
            for node, indexed, _ in inputs
            for loop, size in zip(indexed, node.type.sizes, strict=True)
        )
        if uneven or any(True for _ in loops.body.arguments[loops.inputs].uses):
            return None
        self._scalar_ops += len(steps)
        if self._scalar_ops > _MOST_SCALAR_OPS:
            raise _NoFormulaError
        along = dict(zip(loops.output, dims, strict=True))
        terms = {
            argument: self._term(node, tuple(along.get(loop, ()) for loop in indexed))
            for node, indexed, argument in inputs
        }

        def term_of(value: Value) -> Term:
            return terms.get(value) or self._captured(value)

        for step in steps[:-1]:
            attributes = attributes_of(step)
            if not len(step.results):
                raise _NoFormulaError
            if step.name == "linalg.index":
                terms[step.result] = Index(along[mlir.IntegerAttr(attributes["dim"]).value])
            elif step.name == "arith.constant" and not isinstance(
                step.result.type, mlir.ShapedType
            ):
                terms[step.result] = Literal(attributes["value"])
            else:
                arguments = tuple(map(term_of, step.operands))
                terms[step.result] = Apply(step.name, attributes, arguments, step.result.type)
        return term_of(steps[-1].operands[0])

    def _captured(self, value: Value) -> Term:
        node = self._graph.nodes.get(value)
        if not node:
            raise _NoFormulaError
        return (None if node.type.is_tensor else _literal(node)) or Whole(node)


def _literal(node: Node) -> Literal | None:
    if not node.op or node.op.name != "arith.constant":
        return None
    attribute = node.op.handle.attributes["value"]
    if not node.type.is_tensor:
        return Literal(attribute)
    if not isinstance(attribute, mlir.DenseElementsAttr) or "complex" in node.type.element:
        return None
    return Literal(attribute.get_splat_value()) if attribute.is_splat else None


def _regroup(axes: Sequence[Axis], sizes: Sequence[int]) -> tuple[Axes, ...]:
    rest = list(atoms(axes))[::-1]
    dims = []
    for size in sizes:
        taken: list[Axis] = []
        while (missing := size // prod(axis.size for axis in taken)) > 1:
            axis = rest.pop()
            if missing % axis.size:
                if axis.size % missing:
                    raise _NoFormulaError
                axis.parts = (Axis(missing), Axis(axis.size // missing))
                rest.append(axis.parts[1])
                axis = axis.parts[0]
            taken.append(axis)
        dims.append(tuple(taken))
    return tuple(dims)


def _unpack(
    pack: Operation, dims: tuple[Axes, ...], sizes: Sequence[int]
) -> tuple[Axes, ...] | None:
    """Returns the axes of each dimension of a pack's source, unless the pack pads."""
    permutation = attributes_of(pack).get("outer_dims_perm")
    order = [] if permutation is None else list(mlir.DenseI64ArrayAttr(permutation))
    source = [dims[order.index(dim) if order else dim] for dim in range(len(sizes))]
    for tile, dim in enumerate(mlir.DenseI64ArrayAttr(pack.attributes["inner_dims_pos"])):
        source[dim] += dims[len(sizes) + tile]
    exact = all(prod(a.size for a in dim) == size for dim, size in zip(source, sizes, strict=True))
    return tuple(source) if exact else None
