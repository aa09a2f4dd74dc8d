"""A weight as `(level - zero) * scale + offset`, where only the level depends on its code.

A kernel can then sum the products of a block's levels, and apply the rest to that sum.
"""

from dataclasses import dataclass, replace

import numpy as np

from hoistcheck.expr.evaluation import Data, can_evaluate, evaluate
from hoistcheck.expr.ranges import range_of, wraps
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Term,
    Variable,
    arith,
    bits_of,
    is_integer,
    substitute,
    subterms,
)
from hoistcheck.layouts.formats import WeightFormat

_SCALINGS = ("arith.mulf", "arith.divf")
_TO_FLOAT = ("arith.sitofp", "arith.uitofp")
_LARGEST_ZERO = 1 << 16


@dataclass(frozen=True)
class Affine:
    """The three terms are f32, and of the side values. One that changes nothing is None."""

    level: Term
    """As an f32, the part of the weight's term that depends on the code alone."""
    levels: tuple[float, ...]
    """Its value for each code."""
    zero: Term | None = None
    """A small whole number."""
    scale: Term | None = None
    offset: Term | None = None
    is_exact: bool = True
    """Whether the model computes just this in f32, with no other rounding."""

    @property
    def is_whole(self) -> bool:
        return all(abs(each) <= _LARGEST_ZERO and each % 1 == 0 for each in self.levels)

    @property
    def flipped(self) -> int:
        """The code of the least level. It is not 0 if a code's sign is read in the other way."""
        return int(np.argmin(self.levels))

    @property
    def is_linear(self) -> bool:
        """Is each level the least one plus its code, once the bits of `flipped` are flipped?"""
        steps = np.subtract(self.levels, min(self.levels))
        return self.is_whole and np.array_equal(steps, np.arange(len(steps)) ^ self.flipped)


def as_affine(found: WeightFormat, data: Data) -> Affine | None:
    """Returns the form of a weight whose codes are fields, if it has it."""
    value, code = found.value, found.code
    if not found.coding.has_fields:
        return None
    path = [part for part in subterms(value) if code in subterms(part)]
    level = next(part for part in reversed(path) if _is_level(part, value, code))
    if not can_evaluate(substitute(level, {code: Constant.of(0, code.type)})):
        return None
    codes = np.arange(1 << found.coding.bits, dtype=np.int32)
    levels = evaluate(level, (), data, {code: codes})
    form: Affine | None = Affine(
        _as_f32(level), tuple(map(float, levels)), is_exact=level.type != "f64"
    )
    before = level
    for step in path[path.index(level) + 1 :]:
        if not form or not isinstance(step, Apply) or step.operands.count(before) != 1:
            return None
        others = [each for each in step.operands if each is not before]
        if any(each in path for each in others):
            return None
        form = _combined(form, step, before, *others) if len(others) == 1 else _cast(form, step)
        before = step
    return form


def _is_level(part: Term, value: Term, code: Variable) -> bool:
    """Does it come before any side value and any scale, and does the code matter only by it?"""
    for each in subterms(part):
        is_side = isinstance(each, Variable) and each is not code
        if is_side or (isinstance(each, Apply) and each.name in _SCALINGS):
            return False
    return code not in subterms(value, {part})


def _cast(form: Affine, step: Apply) -> Affine | None:
    source = step.operands[0]
    if step.name in ("arith.extui", "arith.uitofp") and range_of(source)[0] < 0:
        return None
    if step.name == "arith.trunci" and wraps(step):
        return None
    if step.name in ("arith.extsi", "arith.extui", "arith.trunci", "arith.extf"):
        return form
    if step.name in (*_TO_FLOAT, "arith.truncf"):
        return replace(form, is_exact=form.is_exact and step.type == "f32")
    return None


def _combined(form: Affine, step: Apply, before: Term, other: Term) -> Affine | None:
    verb, side = step.name.removeprefix("arith."), _as_f32(other)
    if verb not in ("addi", "addf", "mulf") and step.operands[0] is not before:
        return None
    is_first = form.scale is None and form.offset is None
    is_exact = form.is_exact and (is_integer(step.type) or step.type == "f32")
    if verb in ("addi", "subi", "addf", "subf"):
        if is_integer(step.type) and (wraps(step) or not _is_small_integer(other)):
            return None
        if is_first and _is_small_integer(other):
            zero = _added(form.zero, side, negated=verb.startswith("add"))
            return replace(form, zero=zero, is_exact=is_exact)
        offset = _added(form.offset, side, negated=verb == "subf")
        return replace(form, offset=offset, is_exact=is_exact and form.offset is None)
    if verb not in ("mulf", "divf"):
        return None
    is_plain = verb == "mulf" and form.scale is None
    scale = side if is_plain else arith(verb, form.scale or Constant.of_float(1), side)
    moved = form.offset and arith(verb, form.offset, side)
    return replace(form, scale=scale, offset=moved, is_exact=is_exact and is_plain and is_first)


def _added(total: Term | None, term: Term, *, negated: bool) -> Term:
    term = arith("negf", term) if negated else term
    return arith("addf", total, term) if total else term


def _is_small_integer(term: Term) -> bool:
    while isinstance(term, Apply) and term.name in ("arith.extf", *_TO_FLOAT):
        term = term.operands[0]
    return is_integer(term.type) and max(map(abs, range_of(term))) <= _LARGEST_ZERO


def _as_f32(term: Term) -> Term:
    if is_integer(term.type):
        return Apply("arith.sitofp", (term,), "f32")
    if term.type == "f32":
        return term
    return Apply("arith.extf" if bits_of(term.type) < 32 else "arith.truncf", (term,), "f32")
