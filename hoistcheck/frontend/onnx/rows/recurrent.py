"""RNN, GRU and LSTM. Their gates are numbered as ONNX stores them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.rows.pointwise import ACTIVATIONS, clip
from hoistcheck.frontend.onnx.rows.quantized import integer_matmul, quantize_dynamically
from hoistcheck.lowering import (
    moves,
    products,
    readback,
    recurrence,
)
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I64
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.recurrence import Step, Weight
from hoistcheck.lowering.reductions import converted, extreme, wide
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import elementwise, full, generate
from hoistcheck.lowering.tensors import Tensor

Activation = Callable[[Scalar], Scalar]

_DEFAULTS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}
_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
_BY_LOWER_CASE = {name.lower(): each for name, each in ACTIVATIONS.items()}


@dataclass(frozen=True)
class _Cell:
    """One direction's step. Its vectors are the recurrence's bias, and then any peepholes."""

    node: Node
    activations: Sequence[Activation]
    has_peepholes: bool

    def activate(self, number: int, x: Scalar) -> Scalar:
        limit = self.node.get("clip")
        return self.activations[number](clip(x, -limit, limit) if limit else x)

    def rnn(self, step: Step) -> None:
        step.multiply(range(1))
        for at in step.places():
            step.set_state(0, at, self.activate(0, _total(step, 0, at)))

    def gru(self, step: Step) -> None:
        def reset(at: Scalar) -> Scalar:
            return self.activate(0, _total(step, 1, at))

        is_linear = self.node.get("linear_before_reset")
        step.multiply(range(3 if is_linear else 2))
        if not is_linear:
            step.multiply(range(2, 3), lambda at: reset(at) * step.state(0, at))
        for at in step.places():
            keep, rest = self.activate(0, _total(step, 0, at)), _recurred(step, 2, at)
            new = self.activate(1, step.inputs(2, at) + (reset(at) * rest if is_linear else rest))
            step.set_state(0, at, (1 - keep) * new + keep * step.state(0, at))

    def lstm(self, step: Step) -> None:
        def gate(number: int, at: Scalar, seen: Scalar) -> Scalar:
            total = _total(step, number, at)
            return self.activate(
                0, total + step.vector(1, number, at) * seen if self.has_peepholes else total
            )

        step.multiply(range(4))
        for at in step.places():
            memory = step.state(1, at)
            entry = gate(0, at, memory)
            forget = 1 - entry if self.node.get("input_forget") else gate(2, at, memory)
            memory = forget * memory + entry * self.activate(1, _total(step, 3, at))
            step.set_state(1, at, memory)
            step.set_state(0, at, gate(1, at, memory) * self.activations[2](memory))


def _recurred(step: Step, gate: int, at: Scalar) -> Scalar:
    return step.product(gate, at) + step.vector(0, gate, at)


def _total(step: Step, gate: int, at: Scalar) -> Scalar:
    return step.inputs(gate, at) + _recurred(step, gate, at)


def _activations(node: Node, kind: str, directions: int) -> Iterator[Activation]:
    """Each takes as many of the listed alphas and betas as it needs."""
    names = node.get("activations") or _DEFAULTS[kind] * directions
    given = {name: iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    if len(names) < len(_DEFAULTS[kind]) * directions:
        raise MisfitError(f"it has only {len(names)} activations")
    for name in names:
        formula, defaults = _BY_LOWER_CASE.get(name.lower(), (None, {"unknown": 0.0}))
        if formula is None or not defaults.keys() <= given.keys():
            raise UnsupportedError(f"its activation is {name}")
        settings = [next(given[key], default) for key, default in defaults.items()]
        yield lambda x, formula=formula, settings=settings: formula(x, *settings)  # type: ignore[misc]


def _recurrent(
    node: Node,
    kind: str,
    weights: Tensor,
    recurrent: Tensor,
    direction: Callable[[Tensor, int], tuple[Tensor, Weight]],
) -> list[Tensor]:
    """`direction` gives the input's share of one direction's steps, and its recurrent weight."""
    backwards = node.choice(
        "direction", {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}, "forward"
    )
    node.ignore("hidden_size", "output_sequence", "clip", "input_forget", "linear_before_reset")
    order = (1, 0, 2) if node.get("layout", 0) else (0, 1, 2)
    x, directions = moves.transpose(wide(node[0].require_rank(3)), order), len(backwards)
    (length, batch, _), size = x.shape, recurrent.require_rank(3).shape[2]
    width = _GATES[kind] * size
    moves.with_shape(weights, (directions, width, x.shape[2]))
    moves.with_shape(recurrent, (directions, width, size))
    biases = moves.with_shape(
        wide(node.optional(3) or full((directions, 2 * width), 0, x.element)),
        (directions, 2 * width),
    )
    lengths = node.optional(4)
    if lengths is not None:
        lengths = converted(moves.with_shape(lengths, [batch]), I64)
        readback.require_each(
            lambda n: (n >= 0) & (n <= length), lengths, cause="a length lies outside its sequence"
        )
    peepholes = node.optional(7) if kind == "LSTM" else None
    peepholes = peepholes and moves.with_shape(wide(peepholes), (directions, 3 * size))
    starts = [
        moves.with_shape(moves.transpose(wide(given), order), (directions, batch, size))
        if (given := node.optional(index))
        else full((directions, batch, size), 0, x.element)
        for index in (5, 6)[: 1 + (kind == "LSTM")]
    ]
    activations, runs = _activations(node, kind, directions), []
    for number, is_backwards in enumerate(backwards):
        first, second = moves.split(moves.entry(biases, 0, number), 0, [width, width])
        shares, weight = direction(x, number)
        cell = _Cell(node, [next(activations) for _ in _DEFAULTS[kind]], peepholes is not None)
        runs.append(
            recurrence.run(
                getattr(cell, kind.lower()),
                elementwise(Scalar.__add__, shares, first),
                weight,
                [moves.entry(each, 0, number) for each in starts],
                [second, *([moves.entry(peepholes, 0, number)] if peepholes else [])],
                lengths,
                is_backwards=bool(is_backwards),
            )
        )
    every, *finals = (
        converted(moves.stack(each, 0), node[0].element) for each in zip(*runs, strict=True)
    )
    every = moves.transpose(every, (2, 1, 0, 3) if node.get("layout") else (1, 0, 2, 3))
    return [every, *(moves.transpose(each, order) for each in finals)]


def _in_floats(node: Node) -> list[Tensor]:
    def direction(x: Tensor, number: int) -> tuple[Tensor, Weight]:
        own, held = (wide(moves.entry(node[index], 0, number)) for index in (1, 2))
        return products.matmul(x, own, right_transposed=True), Weight(held)

    return _recurrent(node, node.source.op_type, node[1], node[2], direction)


def _quantized_lstm(node: Node) -> list[Tensor]:
    """Its weights are stored transposed, with a scale for each direction or each column.

    onnxruntime rounds the input on one grid of 8 bits as far as the longest sequence goes, and
    each hidden state on its own.
    """

    def direction(x: Tensor, number: int) -> tuple[Tensor, Weight]:
        own, held, *sides = (moves.entry(node[n], 0, number) for n in (1, 2, 8, 9, 10, 11))
        if lengths := node.optional(4):
            longest = extreme(converted(lengths, I64), [0], largest=True)
            steps = moves.along(generate(x.shape[:1], lambda at: cast(at, I64)), 0, 3)
            x = elementwise(lambda each, at, end: where(at < end, each, 0), x, steps, longest)
        codes, step, centre = quantize_dynamically(x)
        sums = integer_matmul(codes, own, centre, sides[1])
        shares = elementwise(lambda total, a, b: cast(total, F32) * (a * b), sums, step, sides[0])
        scale, zero = (moves.expand(each, held.shape[1:]) for each in sides[2:])
        is_centred = node[11].numbers is not None and not node[11].numbers.any()
        return shares, Weight(moves.transpose(held, (1, 0)), scale, None if is_centred else zero)

    weights = (moves.transpose(node[index].require_rank(3), (0, 2, 1)) for index in (1, 2))
    return _recurrent(node, "LSTM", next(weights), next(weights), direction)


ROWS = {
    **dict.fromkeys(_DEFAULTS, Row(_in_floats)),
    "com.microsoft.DynamicQuantizeLSTM": Row(_quantized_lstm),
}
