"""A TFLite model under LiteRT, for a compiled module to be held to. A key is a tensor's number."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from hoistcheck.frontend.base import Source
from hoistcheck.frontend.originals import Array, Behaviour, Dataflow, Original, RejectedError, Step
from hoistcheck.frontend.tflite import importing, litert, reading
from hoistcheck.frontend.tflite.graph import Operator

_NAMED = {
    Behaviour.SUMS: "BATCH_MATMUL CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"
    f" {reading.MEDIAPIPE_TRANSPOSE}",
    Behaviour.WIDENS: "DEQUANTIZE",
    Behaviour.AMPLIFIES: "COS DIV LOG POW RSQRT SIN SQRT",
    Behaviour.JUMPS: "ARG_MAX ARG_MIN ATAN2 CAST CEIL EQUAL FLOOR FLOOR_DIV FLOOR_MOD GREATER"
    " GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL ROUND SIGN TOPK_V2 UNIQUE WHERE",
    Behaviour.HIDES: "IF STABLEHLO_COMPOSITE UNIDIRECTIONAL_SEQUENCE_LSTM WHILE",
    Behaviour.MEASURES: "RANK SHAPE",
}
_BEHAVIOURS = {name: each for each, names in _NAMED.items() for name in names.split()}


class TfliteOriginal(Original):
    def __init__(self, source: Source, function: str) -> None:
        super().__init__(source, function)
        self._model, self._content = reading.read_model(self.path, source.label)
        self._entry = next(e for e in reading.find_entries(self._model) if e.function == function)
        self._subgraph = self._model.subgraphs[self._entry.subgraph]

    def dataflow(self) -> Dataflow:
        graph, subgraph = reading.read_graph(self._model, self._entry.subgraph), self._subgraph
        steps = (
            Step(each.name, _behaviour(each), _keys(stored.inputs), _keys(stored.outputs))
            for each, stored in zip(graph.operators, subgraph.operators, strict=True)
        )
        return Dataflow(_keys(subgraph.inputs), tuple(steps), _keys(subgraph.outputs))

    def random_outputs(self) -> dict[int, str]:
        return {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self._call(inputs, self._subgraph.outputs).values())

    def values(self, inputs: Sequence[Array], keys: Sequence[str]) -> dict[str, Array]:
        """A delegate keeps no value between its layers."""
        found = self._call(
            inputs,
            list(map(int, keys)),
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        return {keys[place]: array for place, array in found.items()}

    def import_cut(self, fed: Mapping[str, Array], wanted: Sequence[str], output: Path) -> None:
        model, _ = reading.read_model(self.path, self.source.label)
        subgraph, entry = model.subgraphs[self._entry.subgraph], self._entry
        importing.fix_sizes(model, entry, self.source.options.dims)
        twins = {int(key): len(subgraph.tensors) + place for place, key in enumerate(fed)}
        for key, array in fed.items():
            twin = type(subgraph.tensors[0])()
            vars(twin).update(vars(subgraph.tensors[int(key)]), shape=list(array.shape))
            subgraph.tensors.append(twin)
        for operator in subgraph.operators:
            operator.inputs = [twins.get(int(number), number) for number in operator.inputs]
        subgraph.inputs, subgraph.outputs = (
            [*subgraph.inputs, *twins.values()],
            list(map(int, wanted)),
        )
        cut = replace(entry, input_names=_keys(subgraph.inputs), output_names=tuple(wanted))
        graphs = [reading.read_graph(model, index) for index in range(len(model.subgraphs))]
        importing.write_module(
            graphs, self.source.label, self.source.options.target, {cut: []}, output
        )

    def _call(
        self, inputs: Sequence[Array], ports: Sequence[int], **options: Any
    ) -> dict[int, Array]:
        """Returns those of some tensors that hold numbers, by their places among `ports`."""
        found = {}
        try:
            with litert.captured_stderr():
                interpreter = Interpreter(model_content=self._content, num_threads=1, **options)
                native = litert.invoke(interpreter, self._model, self._entry, inputs)
        except (RuntimeError, ValueError) as error:
            raise RejectedError(litert.cause(error)) from None
        for place, port in enumerate(ports):
            with suppress(ValueError):
                found[place] = native.GetTensor(int(port), self._entry.subgraph)
        return found


def _keys(numbers: Sequence[int]) -> tuple[str, ...]:
    return tuple(str(number) for number in numbers if number >= 0)


def _behaviour(operator: Operator) -> Behaviour:
    named = _BEHAVIOURS.get(operator.kind, Behaviour.SMOOTH)
    is_quantized = any(each.quantization for each in operator.outputs)
    return (
        Behaviour.ROUNDS if is_quantized and named in (Behaviour.SMOOTH, Behaviour.SUMS) else named
    )
