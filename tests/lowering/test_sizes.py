"""The algebra of sizes, held to Python's integers."""

import operator
import random

import pytest

from hoistcheck.lowering import sizes

_STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.at_least, lambda a, b: int(a >= b)),
    (sizes.equal, lambda a, b: int(a == b)),
    (lambda a, _: a // 3, lambda a, _: a // 3),
    (lambda a, _: sizes.rounded_up(a, 2), lambda a, _: -(-a // 2)),
    (lambda a, b: a // sizes.maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: (a * (n := sizes.maximum(5 - b, 1))) // n, lambda a, _: a),
    (lambda a, b: sizes.select(sizes.at_least(a, 2), a, b), lambda a, b: a if a >= 2 else b),
]


@pytest.mark.parametrize("seed", range(60))
def test_simplifying_and_learning_change_no_value(seed):
    draw = random.Random(seed)
    symbols = [sizes.new_symbol(name, is_input=True) for name in "abc"]
    numbers = [draw.choice([0, 1, 1, 2, 7, 12]) for _ in symbols]
    values = {sizes.symbols_in(s)[0]: n for s, n in zip(symbols, numbers, strict=True)}
    pairs = [*zip(symbols, numbers, strict=True), *((n, n) for n in (-2, 0, 1, 3))]
    with sizes.knowing(sizes.Facts()) as facts:
        for _ in range(16):
            (a, x), (b, y) = draw.choices(pairs, k=2)
            symbolic, plain = draw.choice(_STEPS)
            pairs.append((symbolic(sizes.resolved(a), sizes.resolved(b)), plain(x, y)))
            if draw.random() < 0.25:
                facts.learn(
                    sizes.equal(a, b) if x == y else sizes.at_least(*(a, b)[:: 1 if x > y else -1])
                )
        found = [(sizes.resolved(size), sizes.bounds(size), number) for size, number in pairs]
    for size, (least, most), number in found:
        assert sizes.substituted(size, values) == number
        assert least <= number <= most
        for atom in sizes.atoms_in(size):
            if getattr(atom, "verb", "") == "floor":
                assert sizes.substituted(atom.operands[1], values) > 0, "a call needs that"


def test_equal_sizes_have_one_spelling():
    batch, length = sizes.new_symbol("batch"), sizes.new_symbol("length")
    assert (batch * length * 64) // (batch * 16) == 4 * length
    assert (length + 3) * 2 - length - 6 == length
    assert sizes.minimum(length, length + 1) == length
