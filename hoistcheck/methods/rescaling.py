"""Whether a contraction can sum a weight's narrow data, and correct the sum afterwards.

If a weight is `(q - z) * s`, with `z` and `s` the same along the reduction, then
`sum(x * w) = (sum(x * q) - z * sum(x)) * s`. In integers that is exact. In floats the difference
cancels, so only a scale may move.
"""

from dataclasses import dataclass

from hoistcheck.expr.indices import Axis
from hoistcheck.expr.ranges import range_of, wraps
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Load,
    Position,
    Term,
    bits_of,
    free_axes,
    is_integer,
    subterms,
)
from hoistcheck.ir.builder import Verb
from hoistcheck.lifting.contractions import CASTS, Contraction
from hoistcheck.lifting.formulas import Formula

PAYLOADS = frozenset({"i8", "i16", "f16", "bf16", "f32"})
"""The types that IREE's loops read well."""

_UNSIGNED = frozenset({"arith.extui", "arith.uitofp"})
_VERBS: tuple[Verb, ...] = ("add", "sub", "mul")
_ARITHMETIC: dict[str, Verb] = {f"arith.{verb}{kind}": verb for verb in _VERBS for kind in "fi"}
_ARITHMETIC["arith.divf"] = "div"
_SIGNIFICAND_BITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}


@dataclass(frozen=True)
class Correction:
    """One step from the narrow data to the weight, which can be applied to the sum instead."""

    verb: Verb
    operand: Term


@dataclass(frozen=True)
class Rescaling:
    """A weight as narrow data, and the corrections that follow its contraction."""

    payload: Load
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


def plan_rescaling(contraction: Contraction, formula: Formula, *, exact: bool) -> Rescaling | None:
    """Splits a weight into narrow data and corrections. With `exact`, floats may have none."""
    loops, op = contraction.loops, contraction.op
    # An unscaled sum could overflow a narrower accumulator.
    if contraction.is_data_tiled or op.results[0].type.element not in ("f32", "f64", "i32", "i64"):
        return None
    weight_dims = zip(formula.dims, loops.dims[contraction.weight], strict=True)
    summed = {axis for dim, loop in weight_dims if loop in loops.reductions for axis in dim}
    term = formula.term
    for cast in contraction.casts[contraction.weight]:
        term = Apply(cast.name, (term,), str(cast.result.type))
    found = _split(term, summed, op.operands[contraction.weight].type.element)
    if not found or found.payload.type not in PAYLOADS:
        return None
    rounds = found.corrections and op.results[0].type.element.startswith("f")
    if (exact and rounds) or not summed <= free_axes(found.payload):
        return None
    spans_sum = loops.reductions <= set(loops.dims[contraction.other])
    if found.has_offset and (contraction.is_convolution or not spans_sum):
        return None
    terms = [part for step in found.corrections for part in subterms(step.operand)]
    for part in (found.payload, *terms):
        cuts_across = isinstance(part, Load) and formula.whole_dims(part) is None
        if cuts_across or isinstance(part, Position):
            return None
    return found


def _split(term: Term, summed: set[Axis], weight_element: str) -> Rescaling | None:
    """Follows the one operand that varies along the reduction, from the weight to its data."""
    corrections: list[Correction] = []
    unsigned = False
    steps: list[Apply] = []
    while isinstance(term, Apply):
        varying = [i for i, operand in enumerate(term.operands) if free_axes(operand) & summed]
        if len(varying) != 1 or not _is_plain(term, weight_element):
            return None
        inner = term.operands[varying[0]]
        if verb := _ARITHMETIC.get(term.name):
            operand = term.operands[1 - varying[0]]
            if varying[0] and verb in ("sub", "div"):
                return None
            if verb in ("mul", "div") or not _is_zero(operand):
                corrections.insert(0, Correction(verb, operand))
        elif term.name not in CASTS:
            return None
        elif term.name in _UNSIGNED and isinstance(inner, Load):
            unsigned = True
        elif term.name in _UNSIGNED and range_of(inner)[0] < 0:
            return None
        steps.append(term)
        term = inner
    if not isinstance(term, Load):
        return None
    floats = [step for step in steps if not is_integer(step.type)]
    keeps_values = all(_keeps_value(step) for step in floats if step.name in CASTS)
    in_sum_type = all(step.type == steps[0].type for step in floats if step.name in _ARITHMETIC)
    scales = all(each.verb in ("mul", "div") for each in corrections)
    exact = not floats or (keeps_values and not corrections)
    scales_only = keeps_values and in_sum_type and scales and term.type == "i8"
    return Rescaling(term, unsigned, tuple(corrections), exact, scales_only)


def _keeps_value(cast: Apply) -> bool:
    """Does a cast to a float hold every value that it can be given?"""
    if cast.name in ("arith.extf", "arith.truncf"):
        return cast.name == "arith.extf"
    low, high = range_of(cast.operands[0])
    if cast.name == "arith.uitofp" and low < 0:
        low, high = 0, (1 << bits_of(cast.operands[0].type)) - 1
    return max(-low, high) <= 1 << _SIGNIFICAND_BITS.get(cast.type, 0)


def _is_plain(term: Apply, weight_element: str) -> bool:
    """Is this step free of wrapping integers, and of floats narrower than the weight's own?"""
    if is_integer(term.type):
        return term.name not in _ARITHMETIC or not wraps(term)
    return bits_of(term.type) >= 32 or (bits_of(term.type) == 16 and term.type == weight_element)


def _is_zero(term: Term) -> bool:
    while isinstance(term, Apply) and (term.name in CASTS or term.name == "arith.trunci"):
        term = term.operands[0]
    return isinstance(term, Constant) and term.number == 0
