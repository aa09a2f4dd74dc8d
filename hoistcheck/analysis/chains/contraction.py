"""Matmuls and convolutions, and whether one can read a weight's narrow data directly.

IREE's CPU backend gives its matmul tiling only to a body that casts, multiplies and adds; with a
scale inside, the same op runs about five times slower. A named matmul keeps its tiling when the
widening is a separate op in the same dispatch. Otherwise, if a weight is `(q - z) * s`, with `z`
and `s` the same along the reduction, then `sum(x * w) = (sum(x * q) - z * sum(x)) * s`. In integers
that is exact. In floats the difference cancels, so only a scale may move.
"""

from dataclasses import dataclass
from math import prod

from hoistcheck.analysis.chains.formula import (
    Apply,
    Axis,
    Formula,
    Index,
    Leaf,
    Literal,
    Term,
    Whole,
    atoms,
    axes_of,
    subterms,
    whole_dims,
)
from hoistcheck.ir import mlir
from hoistcheck.ir.builder import Verb
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.loops import Loops
from hoistcheck.ir.mlir import AffineMap, Operation, Value
from hoistcheck.ir.types import element_bits
from hoistcheck.ir.walking import (
    number_in,
    producer,
)

_SIGNED = frozenset({"arith.extsi", "arith.sitofp"})
_UNSIGNED = frozenset({"arith.extui", "arith.uitofp"})
_CASTS = _SIGNED | _UNSIGNED | {"arith.extf", "arith.truncf"}
_VERBS: tuple[Verb, ...] = ("add", "sub", "mul")
_ARITHMETIC: dict[str, Verb] = {f"arith.{verb}{kind}": verb for verb in _VERBS for kind in "fi"}
_ARITHMETIC["arith.divf"] = "div"
_NAMED_MATMULS = ("linalg.matmul", "linalg.batch_matmul")
_SIGNIFICAND_BITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}
_PAYLOADS = frozenset({"i8", "i16", "f16", "bf16", "f32"})


@dataclass(frozen=True)
class Contraction:
    """An op that sums the products of a weight and one other input."""

    op: Op
    loops: Loops
    weight: int
    """The weight's operand number: 0 or 1."""
    casts: tuple[tuple[Operation, ...], tuple[Operation, ...]]
    """For each input, the casts between it and the product."""

    @property
    def other(self) -> int:
        return 1 - self.weight

    @property
    def is_convolution(self) -> bool:
        return None in self.loops.dims[self.other]

    @property
    def is_packed(self) -> bool:
        return self.op.name.endswith("mmt4d")

    @property
    def starts_at_zero(self) -> bool:
        init = self.op.operands[2].op
        scalar = init.operands[0].op if init and init.name == "linalg.fill" else None
        if not scalar or scalar.name != "arith.constant":
            return False
        return number_in(scalar.handle.attributes["value"]) == 0

    @property
    def reuse(self) -> int | None:
        sizes = zip(self.loops.output, self.op.results[0].type.shape or (), strict=True)
        others = [size for loop, size in sizes if loop not in self.loops.dims[self.weight]]
        return None if None in others else prod(size or 0 for size in others)

    @property
    def spans_innermost(self) -> bool:
        sizes = zip(self.loops.output, self.op.results[0].type.shape or (), strict=True)
        loops = [loop for loop, size in sizes if size != 1]
        return bool(loops) and loops[-1] in self.loops.dims[self.weight]

    def stored_order(self, formula: Formula) -> list[int]:
        """Orders a matmul's weight like its largest leaf, so that widening need not transpose."""
        dims = list(range(len(formula.dims)))
        takes_maps = self.op.name in (*_NAMED_MATMULS, "linalg.generic", "linalg.contract")
        if not takes_maps or self.is_convolution or not formula.leaves:
            return dims
        largest = atoms(max(formula.leaves, key=lambda leaf: leaf.node.type.elements).axes)

        def place(dim: int) -> int:
            return min((largest.index(a) for a in formula.dims[dim] if a in largest), default=-1)

        # A named batch matmul wants its batch first.
        first = int(self.op.name == "linalg.batch_matmul")
        return dims[:first] + sorted(dims[first:], key=place)

    def panel_dim(self, formula: Formula) -> int | None:
        """Returns the weight's first dimension that the output has and the other input lacks."""
        other = self.loops.maps[self.other]
        for dim, loop in enumerate(self.loops.dims[self.weight]):
            if formula.dims[dim] and loop in self.loops.output and not _mentions(other, loop):
                return dim
        return None


def _mentions(affine_map: AffineMap, loop: int | None) -> bool:
    pending = list(affine_map.results)
    while pending:
        expression = pending.pop()
        if isinstance(expression, mlir.AffineBinaryExpr):
            pending += [expression.lhs, expression.rhs]
        elif isinstance(expression, mlir.AffineDimExpr) and expression.position == loop:
            return True
    return False


def as_contraction(op: Op, weight: Node) -> Contraction | None:
    """Returns `op` as a contraction, if it is one and `weight` is just one of its two inputs."""
    loops = op.loops
    if not loops or loops.inputs != 2 or len(op.results) != 1 or not loops.reductions:
        return None
    if op.operands.count(weight) != 1 or op.operands[2] is weight:
        return None
    position = op.operands.index(weight)
    if None in loops.dims[position] or None in loops.output:
        return None
    arguments = list(loops.body.arguments)
    add = producer(loops.yielded)
    if not add or add.name not in ("arith.addf", "arith.addi"):
        return None
    terms = [operand for operand in add.operands if operand != arguments[2]]
    multiply = producer(terms[0]) if len(terms) == 1 else None
    if not multiply or multiply.name not in ("arith.mulf", "arith.muli"):
        return None
    casts = dict(map(_peel_casts, multiply.operands))
    if casts.keys() != set(arguments[:2]):
        return None
    return Contraction(op, loops, position, (casts[arguments[0]], casts[arguments[1]]))


def _peel_casts(value: Value) -> tuple[Value, tuple[Operation, ...]]:
    casts: tuple[Operation, ...] = ()
    while (op := producer(value)) and op.name in _CASTS:
        value, casts = op.operands[0], (op, *casts)
    return value, casts


@dataclass(frozen=True)
class Correction:
    """One step from the narrow data to the weight, which can be applied to the sum instead."""

    verb: Verb
    operand: Term


@dataclass(frozen=True)
class Fusion:
    """A weight as narrow data, and the corrections that follow its contraction."""

    payload: Leaf
    unsigned: bool
    corrections: tuple[Correction, ...]
    exact: bool
    """Whether that changes nothing but the order of the sum."""
    scales_only: bool
    """Whether it only moves a scale of the sum's own type past a sum over 8-bit integers.

    That sum overflows only if the sum of the activations' magnitudes exceeds 1e36.
    """

    @property
    def has_offset(self) -> bool:
        return any(step.verb in ("add", "sub") for step in self.corrections)


def can_widen_tiles(contraction: Contraction, formula: Formula) -> bool:
    """Can the weight be widened within the matmul's dispatch, a tile at a time?"""
    named = contraction.op.name in _NAMED_MATMULS
    if contraction.is_packed or contraction.is_convolution or not (named or contraction.reuse == 1):
        return False
    return all(
        isinstance(part, Apply | Literal)
        or (isinstance(part, Whole) and not part.node.type.is_tensor)
        or (
            isinstance(part, Leaf)
            and part.node.type.element in _PAYLOADS
            and whole_dims(part, formula.dims) is not None
        )
        for part in subterms(formula.term)
    )


def plan_fusion(contraction: Contraction, formula: Formula, *, exact: bool) -> Fusion | None:
    """Splits a weight into narrow data and corrections. With `exact`, floats may have none."""
    loops, op = contraction.loops, contraction.op
    # An unscaled sum could overflow a narrower accumulator.
    if contraction.is_packed or op.results[0].type.element not in ("f32", "f64", "i32", "i64"):
        return None
    weight_dims = zip(formula.dims, loops.dims[contraction.weight], strict=True)
    summed = {axis for dim, loop in weight_dims if loop in loops.reductions for axis in dim}
    term = formula.term
    for cast in contraction.casts[contraction.weight]:
        term = Apply(cast.name, {}, (term,), cast.result.type)
    fusion = _split(term, summed, op.operands[contraction.weight].type.element)
    if not fusion or fusion.payload.node.type.element not in _PAYLOADS:
        return None
    rounds = fusion.corrections and op.results[0].type.element.startswith("f")
    if (exact and rounds) or not summed <= axes_of(fusion.payload):
        return None
    spans_sum = loops.reductions <= set(loops.dims[contraction.other])
    if fusion.has_offset and (contraction.is_convolution or not spans_sum):
        return None
    terms = [part for step in fusion.corrections for part in subterms(step.operand)]
    for part in (fusion.payload, *terms):
        if isinstance(part, Index) or (
            isinstance(part, Leaf) and whole_dims(part, formula.dims) is None
        ):
            return None
    return fusion


def _split(term: Term, summed: set[Axis], weight_element: str) -> Fusion | None:
    """Follows the one operand that varies along the reduction, from the weight to its data."""
    corrections: list[Correction] = []
    unsigned = False
    steps: list[Apply] = []
    while isinstance(term, Apply):
        varying = [i for i, operand in enumerate(term.operands) if axes_of(operand) & summed]
        if len(varying) != 1 or not _is_plain(term, weight_element):
            return None
        inner = term.operands[varying[0]]
        if verb := _ARITHMETIC.get(term.name):
            operand = term.operands[1 - varying[0]]
            if varying[0] and verb in ("sub", "div"):
                return None
            if verb in ("mul", "div") or not _is_zero(operand):
                corrections.insert(0, Correction(verb, operand))
        elif term.name not in _CASTS:
            return None
        elif term.name in _UNSIGNED and isinstance(inner, Leaf):
            unsigned = True
        elif term.name in _UNSIGNED and _range(inner)[0] < 0:
            return None
        steps.append(term)
        term = inner
    if not isinstance(term, Leaf):
        return None
    floats = [step for step in steps if isinstance(step.type, mlir.FloatType)]
    keeps_values = all(_keeps_value(step) for step in floats if step.name in _CASTS)
    in_sum_type = all(step.type == steps[0].type for step in floats if step.name in _ARITHMETIC)
    scales = all(each.verb in ("mul", "div") for each in corrections)
    exact = not floats or (keeps_values and not corrections)
    scales_only = keeps_values and in_sum_type and scales and term.node.type.element == "i8"
    return Fusion(term, unsigned, tuple(corrections), exact, scales_only)


def _keeps_value(cast: Apply) -> bool:
    """Does a cast to a float hold every value that it can be given?"""
    if cast.name in ("arith.extf", "arith.truncf"):
        return cast.name == "arith.extf"
    low, high = _range(cast.operands[0])
    largest = high - low if cast.name == "arith.uitofp" and low < 0 else max(-low, high)
    return largest <= 1 << _SIGNIFICAND_BITS.get(str(cast.type), 0)


def _is_plain(term: Apply, weight_element: str) -> bool:
    """Is this step free of wrapping integers, and of floats narrower than the weight's own?"""
    if isinstance(term.type, mlir.FloatType):
        return term.type.width >= 32 or (term.type.width == 16 and str(term.type) == weight_element)
    return term.name not in _ARITHMETIC or _arithmetic_range(term) is not None


def _is_zero(term: Term) -> bool:
    while isinstance(term, Apply) and (term.name in _CASTS or term.name == "arith.trunci"):
        term = term.operands[0]
    return isinstance(term, Literal) and number_in(term.attribute) == 0


def _full_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def _bits(term: Term) -> int:
    if isinstance(term, Leaf | Whole):
        return term.node.type.bits
    if isinstance(term, Index):
        return 64
    return element_bits(term.attribute.type if isinstance(term, Literal) else term.type)


def _range(term: Term) -> tuple[int, int]:
    """Returns the least and greatest value of an integer term, read as signed."""
    full = _full_range(_bits(term))
    if isinstance(term, Literal) and _bits(term) > 1:
        number = mlir.IntegerAttr(term.attribute).value
        return number, number
    if not isinstance(term, Apply):
        return full
    if term.name in ("arith.extsi", "arith.extui", "arith.trunci"):
        low, high = _range(term.operands[0])
        if term.name == "arith.extui" and low < 0:
            return 0, (1 << _bits(term.operands[0])) - 1
        return (low, high) if full[0] <= low and high <= full[1] else full
    return (_arithmetic_range(term) if term.name in _ARITHMETIC else None) or full


def _arithmetic_range(term: Apply) -> tuple[int, int] | None:
    """Returns the range of an integer sum, difference or product, or None if it can wrap."""
    left, right = map(_range, term.operands)
    verb = _ARITHMETIC[term.name]
    ends = [{"add": a + b, "sub": a - b, "mul": a * b}[verb] for a in left for b in right]
    low, high = _full_range(_bits(term))
    return (min(ends), max(ends)) if low <= min(ends) and max(ends) <= high else None
