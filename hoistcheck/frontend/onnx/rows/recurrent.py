"""RNN, GRU and LSTM. The input's share of every step is one product, and a loop does the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.rows.pointwise import ACTIVATIONS, clip
from hoistcheck.lowering import (
    control,
    moves,
    products,
    readback,
    tensors,
)
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I32, I64
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.reductions import converted, wide
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, full, owned
from hoistcheck.lowering.tensors import Tensor

Activation = Callable[[Scalar], Scalar]

_DEFAULTS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}
_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
_BY_LOWER_CASE = {name.lower(): each for name, each in ACTIVATIONS.items()}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, and the node's settings."""

    node: Node
    recurrence: Tensor
    bias: Tensor
    """The bias that goes with the recurrence."""
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def gates(self, x: Tensor, first: int = 0, count: int | None = None) -> list[Tensor]:
        """Cuts the last axis into its gates."""
        size = self.recurrence.shape[1]
        count = count or tensors.fixed([x.shape[-1] // size])[0]
        return [moves.part(x, -1, n * size, size) for n in range(first, first + count)]

    def recur(self, hidden: Tensor, first: int, count: int) -> list[Tensor]:
        size = self.recurrence.shape[1]
        weight, bias = (
            moves.part(each, 0, first * size, count * size) for each in (self.recurrence, self.bias)
        )
        sums = products.matmul(hidden, weight, right_transposed=True)
        return self.gates(elementwise(Scalar.__add__, sums, bias), 0, count)

    def activate(self, number: int, x: Scalar) -> Scalar:
        return self.activations[number](
            clip(x, -limit, limit) if (limit := self.node.get("clip")) else x
        )

    def rnn(self, given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [elementwise(lambda x, h: self.activate(0, x + h), given, *self.recur(hidden, 0, 1))]

    def gru(self, given: Tensor, hidden: Tensor) -> list[Tensor]:
        inputs, is_linear = self.gates(given, 0, 3), self.node.get("linear_before_reset")
        recurred = self.recur(hidden, 0, 3 if is_linear else 2)
        keep, reset = (
            elementwise(lambda x, h: self.activate(0, x + h), inputs[n], recurred[n])
            for n in (0, 1)
        )
        if is_linear:
            rest = elementwise(Scalar.__mul__, reset, recurred[2])
        else:
            (rest,) = self.recur(elementwise(Scalar.__mul__, reset, hidden), 2, 1)
        return [
            elementwise(
                lambda z, x, r, h: (1 - z) * self.activate(1, x + r) + z * h,
                keep,
                inputs[2],
                rest,
                hidden,
            )
        ]

    def lstm(self, given: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        pairs = zip(self.gates(given, 0, 4), self.recur(hidden, 0, 4), strict=True)
        entry, output, forget, new = (elementwise(Scalar.__add__, *pair) for pair in pairs)

        def gate(total: Tensor, number: int, seen: Tensor) -> Tensor:
            if self.peepholes is None:
                return elementwise(lambda x: self.activate(0, x), total)
            (hole,) = self.gates(self.peepholes, number, 1)
            return elementwise(lambda x, p, c: self.activate(0, x + p * c), total, hole, seen)

        entry = gate(entry, 0, memory)
        forget = (
            elementwise(lambda i: 1 - i, entry)
            if self.node.get("input_forget")
            else gate(forget, 2, memory)
        )
        memory = elementwise(
            lambda f, c, i, x: f * c + i * self.activate(1, x), forget, memory, entry, new
        )
        return [
            elementwise(lambda o, c: o * self.activations[2](c), gate(output, 1, memory), memory),
            memory,
        ]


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


def _recurrent(node: Node, kind: str, weights: Tensor, recurrence: Tensor) -> list[Tensor]:
    backwards = node.choice(
        "direction", {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}, "forward"
    )
    node.ignore("hidden_size", "output_sequence", "clip", "input_forget", "linear_before_reset")
    order = (1, 0, 2) if node.get("layout", 0) else (0, 1, 2)
    x, directions = moves.transpose(wide(node[0].require_rank(3)), order), len(backwards)
    (length, batch, _), size = x.shape, recurrence.require_rank(3).shape[2]
    width = _GATES[kind] * size
    moves.with_shape(weights, (directions, width, x.shape[2]))
    moves.with_shape(recurrence, (directions, width, size))
    biases = moves.with_shape(
        wide(node.optional(3) or full((directions, 2 * width), 0, x.element)),
        (directions, 2 * width),
    )
    lengths = node.optional(4)
    if lengths is not None:
        lengths = moves.unsqueeze(converted(moves.with_shape(lengths, [batch]), I64), 1)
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
        own, held, bias = (
            wide(moves.entry(each, 0, number)) for each in (weights, recurrence, biases)
        )
        first, second = moves.split(bias, 0, [width, width])
        given = elementwise(Scalar.__add__, products.matmul(x, own, right_transposed=True), first)
        holes = peepholes and moves.entry(peepholes, 0, number)
        cell = _Cell(node, held, second, holes, [next(activations) for _ in _DEFAULTS[kind]])
        states = [moves.entry(each, 0, number) for each in starts]
        runs.append(
            _run(getattr(cell, kind.lower()), given, states, lengths, is_backwards=is_backwards)
        )
    every, *finals = (
        converted(moves.stack(each, 0), node[0].element) for each in zip(*runs, strict=True)
    )
    every = moves.transpose(every, (2, 1, 0, 3) if node.get("layout") else (1, 0, 2, 3))
    return [every, *(moves.transpose(each, order) for each in finals)]


def _run(
    cell: Callable[..., list[Tensor]],
    given: Tensor,
    starts: Sequence[Tensor],
    lengths: Tensor | None,
    *,
    is_backwards: bool,
) -> list[Tensor]:
    """Returns each step's hidden state, and the final states. Past an entry's length, both rest."""
    length = given.shape[0]

    def step(number: Size, carried: Sequence[Tensor]) -> tuple[Size, list[Tensor]]:
        time, (every, *before) = length - 1 - number if is_backwards else number, carried
        after = cell(moves.entry(given, 0, time), *before)
        shown = after[0]
        if lengths is not None:
            shown = elementwise(lambda n, new: where(n > time, new, 0), lengths, shown)
            after = [
                elementwise(lambda n, new, old: where(n > time, new, old), lengths, *pair)
                for pair in zip(after, before, strict=True)
            ]
        return 1, [moves.put(every, moves.unsqueeze(shown, 0), (time, 0, 0)), *after]

    room = owned(full((length, *starts[0].shape), 0, given.element))
    every, *finals = (
        step(0, [room, *starts])[1]
        if length == 1
        else control.repeat(length, 1, [room, *starts], step)
    )
    if lengths is not None:
        finals = [
            elementwise(lambda n, final: where(n > 0, final, 0), lengths, each) for each in finals
        ]
    return [every, *finals]


def _quantized_lstm(node: Node) -> list[Tensor]:
    """Its weights are stored transposed, with a scale for each direction or each column."""

    def weight(index: int, scale: int) -> Tensor:
        codes = node[index].require_rank(3)
        step, zero = (moves.reshape(node[scale + n], (codes.shape[0], 1, -1)) for n in (0, 1))
        real = elementwise(
            lambda q, s, z: cast(cast(q, I32) - cast(z, I32), F32) * s, codes, step, zero
        )
        return moves.transpose(real, (0, 2, 1))

    return _recurrent(node, "LSTM", weight(1, 8), weight(2, 10))


ROWS = {
    **{
        kind: Row(lambda node: _recurrent(node, node.source.op_type, node[1], node[2]))
        for kind in _DEFAULTS
    },
    "com.microsoft.DynamicQuantizeLSTM": Row(_quantized_lstm),
}
