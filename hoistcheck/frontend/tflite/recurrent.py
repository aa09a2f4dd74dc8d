"""The fused LSTM that a Keras LSTM layer becomes. The converter lacks it."""

from math import prod

from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation

from hoistcheck.frontend.tflite import layers, numbers
from hoistcheck.frontend.tflite.function import Function, Value, tensor_type
from hoistcheck.frontend.tflite.graph import Operator, UnsupportedError

_GATES = ("input", "forget", "cell", "output")
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _STATES = 1, 5, 12, 18
"""Where each group of operands starts."""
_PLAIN_OPERANDS = [*range(9), *range(_BIASES, _BIASES + 4), _STATES, _STATES + 1]


def lstm(function: Function, operator: Operator) -> list[Value]:
    """Runs in f32. As in LiteRT, a call starts from the state that the last one left."""
    inputs = {position: tensor for position, tensor in enumerate(operator.inputs) if tensor}
    options, (y,) = operator.options, operator.outputs
    if list(inputs) != _PLAIN_OPERANDS or options.diagonalRecurrentTensors:
        raise UnsupportedError("it has peepholes, a projection, normalization or coupled gates")
    if inputs[_WEIGHTS].was_unsigned:
        raise UnsupportedError("its weights are uint8")
    if options.fusedActivationFunction != Activation.TANH:
        raise UnsupportedError("its activation is not tanh")
    x, operands = numbers.real(function, inputs[0]), {}
    rows = function.reshaped(x, (prod(x.shape[:2]), x.shape[2]))
    for number, gate in enumerate(_GATES):
        weight, recurrent, bias = (
            numbers.real(function, inputs[start + number])
            for start in (_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES)
        )
        sums = numbers.activated(
            function, layers.matmul(function, rows, weight), Activation.NONE, bias
        )
        operands[gate], operands[f"{gate}_weight"] = function.reshaped(sums, y.shape), recurrent
    time_axis = 0 if options.timeMajor else 1
    state_type = tensor_type((y.shape[1 - time_axis], y.shape[2]), "f32")
    variables = {
        name: function.unused_variable(f"{y.name}/{name}") for name in ("hidden", "memory")
    }
    operands |= {name: function.load(variable, state_type) for name, variable in variables.items()}
    results = [tensor_type(y.shape, "f32"), state_type, state_type]
    facts = {"gates": _GATES, "time_axis": time_axis, "clip": f"{options.cellClip:e}"}
    sequence, *states = function.emit("lstm", operands, results, **facts)
    for variable, state in zip(variables.values(), states, strict=True):
        function.store(variable, state)
    return [numbers.narrowed(function, sequence, y)]
