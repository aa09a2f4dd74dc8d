"""Spells out as a Loop the forms of LSTM, GRU and RNN that IREE lacks or gets wrong.

IREE ignores sequence lengths, peepholes and the parameters of activations. It has no reverse
direction and no clip, and only its LSTM can run both ways or take dynamic shapes.
onnxruntime's DynamicQuantizeLSTM becomes an LSTM of dequantized weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import affine, graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand, optional
from hoistcheck.frontend.onnx.repairs.loops import with_row

QUANTIZED = "DynamicQuantizeLSTM"

_DEFAULTS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_Activation = Callable[[Builder, ir.Value], ir.Value]


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    if graphs.is_op(node, QUANTIZED, domain=graphs.MICROSOFT):
        build.replace(*_dequantized(node, build))
        return f"{QUANTIZED} -> LSTM"
    if not graphs.is_op(node, *_DEFAULTS) or _is_native(node) or cause(node):
        return None
    build.replace(*_spelled_out(node, build))
    return f"{node.op_type} -> Loop"


def cause(node: ir.Node) -> str | None:
    """Says why a node can be neither compiled nor repaired, if so."""
    unknown = [name for name in attribute(node, "activations", ()) if name not in _PARAMETERS]
    return f"IREE lacks the activation {unknown[0]}" if unknown else None


def _is_native(node: ir.Node) -> bool:
    is_lstm, direction = node.op_type == "LSTM", attribute(node, "direction", "forward")
    return (
        optional(node, 4) is None
        and optional(node, 7) is None
        and not any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
        and set(attribute(node, "activations", ())) <= {"Relu", "Sigmoid", "Tanh"}
        and "hidden_size" in node.attributes
        and (direction == "forward" or (is_lstm and direction == "bidirectional"))
        and (is_lstm or None not in dims(operand(node, 0)))
    )


def _dequantized(node: ir.Node, build: Builder) -> Sequence[ir.Value]:
    """Its weights are stored transposed, with a scale for each direction or each column."""

    def weight(index: int, scale: int) -> ir.Value:
        stored = operand(node, index)
        step, zero = (
            build.reshape(operand(node, scale + i), [dims(stored)[0], 1, -1]) for i in (0, 1)
        )
        zero_or_none = None if graphs.is_zero(operand(node, scale + 1)) else zero
        real = affine.dequantized(
            build, stored, step, zero_or_none, axis=0, block=None, result_type=DataType.FLOAT
        )
        return build.transpose(real, (0, 2, 1))

    inputs = [operand(node, 0), weight(1, 8), weight(2, 10), *node.inputs[3:8]]
    while inputs[-1] is None:
        inputs.pop()
    return build.results("LSTM", len(node.outputs), *inputs, **graphs.attributes(node))


@dataclass(frozen=True)
class _Direction:
    """The weights of one direction."""

    node: ir.Node
    size: int
    recurrence: ir.Value
    """R, transposed."""
    bias: ir.Value | None
    """The bias that goes with R."""
    peepholes: ir.Value | None
    activations: Sequence[_Activation]

    def gate(self, build: Builder, gates: ir.Value, number: int, count: int = 1) -> ir.Value:
        """Returns some gates' part of the last axis."""
        return build.slice(
            gates, len(dims(gates)) - 1, number * self.size, (number + count) * self.size
        )

    def recur(self, build: Builder, hidden: ir.Value, number: int, count: int) -> ir.Value:
        """Returns what the hidden state adds to some gates."""
        product = build.op("MatMul", hidden, self.gate(build, self.recurrence, number, count))
        if self.bias is None:
            return product
        return build.op("Add", product, self.gate(build, self.bias, number, count))

    def activate(self, build: Builder, number: int, *terms: ir.Value) -> ir.Value:
        """Returns an activation of a sum."""
        total, clip = build.op("Sum", *terms), attribute(self.node, "clip")
        return self.activations[number](
            build, build.apply("Clip", total, -clip, clip) if clip else total
        )


def _spelled_out(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Returns Y, Y_h and, of an LSTM, Y_c."""
    batch_first, direction = attribute(node, "layout", 0), attribute(node, "direction", "forward")
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    source, activations = build.transpose(operand(node, 0), order), _activations(node)
    size = dims(operand(node, 2))[2]
    if size is None:
        raise graphs.MalformedError("its hidden size is unknown")
    runs = []
    for index in range(2 if direction == "bidirectional" else 1):
        w, r, b, p = (_pick(build, optional(node, i), index) for i in (1, 2, 3, 7))
        assert w is not None and r is not None
        gates = build.op("MatMul", source, build.transpose(w, (1, 0)))
        if b is not None:
            width = dims(w)[0] or 0
            gates = build.op("Add", gates, build.slice(b, 0, 0, width))
            b = build.slice(b, 0, width, 2 * width)
        own = [next(activations) for _ in _DEFAULTS[node.op_type]]
        weights = _Direction(node, size, build.transpose(r, (1, 0)), b, p, own)
        states = [
            _pick(build, optional(node, i), index, axis=batch_first)
            or build.zeros([build.size(source, 1), size], graphs.dtype(source))
            for i in ((5, 6) if node.op_type == "LSTM" else (5,))
        ]
        runs.append(
            _run(build, weights, gates, states, backward=index == 1 or direction == "reverse")
        )
    axes = [1, *[batch_first] * (len(runs[0]) - 1)]
    results = [
        build.op(
            "Concat",
            *(build.op("Unsqueeze", each, build.const([axis])) for each in parts),
            axis=axis,
        )
        for axis, *parts in zip(axes, *runs, strict=True)
    ][: len(node.outputs)]
    return [build.transpose(results[0], (2, 0, 1, 3)) if batch_first else results[0], *results[1:]]


def _pick(build: Builder, value: ir.Value | None, index: int, axis: int = 0) -> ir.Value | None:
    if value is None:
        return None
    return build.op("Squeeze", build.slice(value, axis, index, index + 1), build.const([axis]))


def _activations(node: ir.Node) -> Iterator[_Activation]:
    """Those that have parameters take them from the node's lists, in turn."""
    given = {name: iter(attribute(node, f"activation_{name}", ())) for name in ("alpha", "beta")}

    def activation(name: str) -> _Activation:
        parameters = {each: next(given[each], None) for each in _PARAMETERS[name]}
        return lambda build, value: build.op(name, value, **parameters)

    return map(activation, [*(attribute(node, "activations") or _DEFAULTS[node.op_type])] * 2)


def _run(
    build: Builder, weights: _Direction, gates: ir.Value, states: list[ir.Value], *, backward: bool
) -> Sequence[ir.Value]:
    """Returns the hidden state of each step, and the last states."""
    node, steps, real = weights.node, build.size(gates, 0), graphs.dtype(gates)
    history = build.zeros([steps, build.size(gates, 1), weights.size], real)
    count = build.const(steps) if isinstance(steps, int) else steps
    inputs = [count, build.const(True, DataType.BOOL), history, *states]
    body = ir.Graph([], [], nodes=[], name=f"{node.name}/step")
    inside = Builder(build.session, node, body)
    time, condition, history, *before = map(inside.argument, inputs)
    if backward:
        time = inside.op("Sub", inside.apply("Sub", count, 1), time)
    after = _STEPS[node.op_type](inside, weights, inside.op("Gather", gates, time), *before)
    row = after[0]
    if (lengths := optional(node, 4)) is not None:
        ends = build.op("Unsqueeze", build.cast(lengths, DataType.INT64), build.const([1]))
        is_live = inside.op("Less", time, ends)
        row = inside.op("Where", is_live, row, inside.const(0, real))
        after = [inside.op("Where", is_live, *pair) for pair in zip(after, before, strict=True)]
    body.outputs.extend(
        [inside.op("Identity", condition), with_row(inside, history, time, row), *after]
    )
    return build.loop(body, *inputs)


def _plain_step(
    build: Builder, weights: _Direction, gates: ir.Value, *states: ir.Value
) -> list[ir.Value]:
    return [weights.activate(build, 0, gates, weights.recur(build, states[0], 0, 1))]


def _gru_step(
    build: Builder, weights: _Direction, gates: ir.Value, *states: ir.Value
) -> list[ir.Value]:
    (hidden,) = states
    both = weights.activate(
        build, 0, weights.gate(build, gates, 0, 2), weights.recur(build, hidden, 0, 2)
    )
    update, reset = weights.gate(build, both, 0), weights.gate(build, both, 1)
    if attribute(weights.node, "linear_before_reset"):
        recalled = build.op("Mul", reset, weights.recur(build, hidden, 2, 1))
    else:
        recalled = weights.recur(build, build.op("Mul", reset, hidden), 2, 1)
    fresh = weights.activate(build, 1, weights.gate(build, gates, 2), recalled)
    return [build.op("Add", fresh, build.op("Mul", update, build.op("Sub", hidden, fresh)))]


def _lstm_step(
    build: Builder, weights: _Direction, gates: ir.Value, *states: ir.Value
) -> list[ir.Value]:
    """The gates are stored in the order input, output, forget, cell."""
    hidden, cell = states
    gates = build.op("Add", gates, weights.recur(build, hidden, 0, 4))

    def gate(number: int, seen: ir.Value) -> ir.Value:
        terms = [weights.gate(build, gates, number)]
        if weights.peepholes is not None:
            terms.append(build.op("Mul", weights.gate(build, weights.peepholes, number), seen))
        return weights.activate(build, 0, *terms)

    admit, fresh = gate(0, cell), weights.activate(build, 1, weights.gate(build, gates, 3))
    if attribute(weights.node, "input_forget"):
        keep = build.op("Sub", build.const(1, graphs.dtype(admit)), admit)
    else:
        keep = gate(2, cell)
    cell = build.op("Add", build.op("Mul", keep, cell), build.op("Mul", admit, fresh))
    return [build.op("Mul", gate(1, cell), weights.activations[2](build, cell)), cell]


_STEPS = {"GRU": _gru_step, "LSTM": _lstm_step, "RNN": _plain_step}
