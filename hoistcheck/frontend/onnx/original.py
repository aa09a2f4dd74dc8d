"""An ONNX model under onnxruntime, for a compiled module to be held to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hoistcheck.frontend.onnx import reference
from hoistcheck.frontend.originals import Array, Behaviour, Dataflow, Original, RejectedError, Step

if TYPE_CHECKING:
    import onnx

_NAMED = {
    Behaviour.SUMS: "Conv ConvTranspose Einsum FusedConv FusedGemm FusedMatMul GRU Gemm LSTM"
    " MatMul MatMulBnb4 MatMulNBits RNN GroupQueryAttention MultiHeadAttention Attention If Loop"
    " Scan DynamicQuantizeMatMul QAttention",
    Behaviour.WIDENS: "DequantizeLinear",
    Behaviour.ROUNDS: "DynamicQuantizeLinear QGemm QuantizeLinear",
    Behaviour.AMPLIFIES: "Acos Acosh Asin Atanh Cos Div GridSample Log Pow Reciprocal Sin Sqrt Tan",
    Behaviour.JUMPS: "ArgMax ArgMin Cast CastLike Ceil Equal Floor Greater GreaterOrEqual Hardmax"
    " IsInf IsNaN Less LessOrEqual Mod NonMaxSuppression NonZero Round Shrink Sign ThresholdedRelu"
    " TopK Unique",
    Behaviour.HIDES: "DynamicQuantizeLSTM",
    Behaviour.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform"
    " RandomUniformLike",
    Behaviour.MEASURES: "Shape Size",
}
_BEHAVIOURS = {name: each for each, names in _NAMED.items() for name in names.split()}
_MOSTLY_OF_SIZES = ("Cast", "CastLike", "Equal")
"""Nearly every subgraph has one of these, for its sizes."""
_WIDE_FLOATS = (1, 11)
"""ONNX's numbers for float32 and float64."""
_MAY_BE_RANDOM = {"Dropout", "GroupQueryAttention", "TopK", *_NAMED[Behaviour.RANDOM].split()}
_SIGNED_WEIGHTS = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulInteger"), (1, 3)),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
}
"""The inputs that hold a weight and its zero point."""
_ALWAYS_UNSIGNED = ("DynamicQuantizeMatMul", "QAttention")


class OnnxOriginal(Original):
    def dataflow(self) -> Dataflow:
        graph = self._model.graph
        bodies = {(each.domain, each.name): each.node for each in self._model.functions}
        steps = []
        for node in graph.node:
            inner, branches = list(_nested(node, bodies)), _nested(node, {})
            reads = dict.fromkeys(name for each in (node, *branches) for name in each.input if name)
            outputs = tuple(filter(None, node.output))
            name = node.name or f"{node.op_type}_{outputs[0] if outputs else ''}"
            if any(each.name == "sliding_window_cache" and each.i for each in node.attribute):
                # onnxruntime leaves stray memory in the rows that such a cache has to spare.
                steps.append(Step(name, Behaviour.RANDOM, tuple(reads), outputs[1:]))
                outputs = outputs[:1]
            steps.append(Step(name, _behaviour(node, inner), tuple(reads), outputs))
        outputs = tuple(each.name for each in graph.output)
        return Dataflow(self.source.input_names, tuple(_in_order(steps)), outputs)

    def random_outputs(self) -> dict[int, str]:
        is_plain = _MAY_BE_RANDOM.isdisjoint(self.source.operators.values())
        return {} if is_plain else super().random_outputs()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._call(self._session, inputs)

    def values(self, inputs: Sequence[Array], keys: Sequence[str]) -> dict[str, Array]:
        model = type(self._model)()
        model.CopyFrom(self._model)
        del model.graph.output[:]
        for key in keys:
            model.graph.output.add(name=key)
        found = self._call(self._open(model, saturates=False), inputs)
        return {key: x for key, x in zip(keys, found, strict=True) if isinstance(x, np.ndarray)}

    def import_cut(self, fed: Mapping[str, Array], wanted: Sequence[str], output: Path) -> None:
        from hoistcheck.frontend.onnx import child_process

        options = replace(self.source.options, cache_length=None, last_token=False, strict=False)
        child_process.import_cut(self.path, options, fed, wanted, output)

    @cached_property
    def _model(self) -> "onnx.ModelProto":
        """MatMulNBits is told to multiply in floats, as a module does."""
        import onnx

        model = onnx.load_model(self.path, "protobuf", load_external_data=False)
        for node in model.graph.node:
            for each in (node, *_nested(node, {})):
                for attribute in each.attribute:
                    if attribute.name == "accuracy_level":
                        attribute.i = 0
        return model

    @cached_property
    def _session(self) -> Any:
        return self._open(self._model if self.source.reference_rounds else None)

    def _open(self, model: "onnx.ModelProto | None", *, saturates: bool = True) -> Any:
        try:
            if model is not None and not saturates:
                _make_weights_unsigned(model, self.path.parent)
            return reference.open_session(self.path, model and model.SerializeToString())
        except Exception as error:
            raise RejectedError(reference.cause(error)) from None

    def _call(self, session: Any, inputs: Sequence[Array]) -> list[Array]:
        try:
            return list(session.run(None, dict(zip(self.source.input_names, inputs, strict=True))))
        except Exception as error:
            raise RejectedError(reference.cause(error)) from None


def _nested(node: "onnx.NodeProto", bodies: Mapping[Any, Any]) -> Iterator["onnx.NodeProto"]:
    graphs = (each.g.node for each in node.attribute if each.HasField("g"))
    for body in (bodies.get((node.domain, node.op_type), ()), *graphs):
        for each in body:
            yield each
            yield from _nested(each, bodies)


def _behaviour(node: "onnx.NodeProto", inner: Sequence["onnx.NodeProto"] = ()) -> Behaviour:
    within = {_behaviour(each) for each in inner if each.op_type not in _MOSTLY_OF_SIZES}
    settings = {each.name: each.i for each in node.attribute}
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    if (
        Behaviour.RANDOM in within
        or may_train
        or (node.op_type == "TopK" and settings.get("sorted") == 0)
    ):
        return Behaviour.RANDOM
    if within & {Behaviour.ROUNDS, Behaviour.JUMPS, Behaviour.HIDES}:
        return Behaviour.HIDES
    if node.op_type.startswith("QLinear"):
        return Behaviour.ROUNDS
    if node.op_type == "Cast" and settings.get("to") in _WIDE_FLOATS:
        return Behaviour.SMOOTH
    if node.op_type == "MaxPool" and any(node.output[1:]):
        return Behaviour.JUMPS
    return _BEHAVIOURS.get(node.op_type, Behaviour.SMOOTH)


def _in_order(steps: Sequence[Step]) -> Iterable[Step]:
    """Some editors leave the nodes out of order."""
    makers = {key: step for step in steps for key in step.outputs}
    before = {step: [makers[key] for key in step.inputs if key in makers] for step in steps}
    return TopologicalSorter(before).static_order()


def _make_weights_unsigned(model: "onnx.ModelProto", folder: Path) -> None:
    """Without VNNI, onnxruntime's products of uint8 by int8 saturate at 16 bits."""
    from onnx import TensorProto, numpy_helper

    graph = model.graph
    stored = {each.name: each for each in graph.initializer}
    signed = {name for name, each in stored.items() if each.data_type == TensorProto.INT8}
    unsigned = {name for name, each in stored.items() if each.data_type == TensorProto.UINT8}
    unsigned.update(n.output[0] for n in graph.node if n.op_type == "DynamicQuantizeLinear")
    for number, node in enumerate(graph.node):
        places: Sequence[int] = _SIGNED_WEIGHTS.get(node.op_type, ())
        names = [node.input[place] if place < len(node.input) else "" for place in places]
        # The first inputs hold the activations and their zero point.
        is_mixed = node.op_type in _ALWAYS_UNSIGNED or not unsigned.isdisjoint(node.input[:3])
        if not (is_mixed and names and names[0] in signed and names[1] in ("", *signed)):
            continue
        node.input.extend([""] * (places[1] + 1 - len(node.input)))
        for place, name in zip(places, names, strict=True):
            codes = numpy_helper.to_array(stored[name], str(folder)) if name else np.zeros((), "i1")
            node.input[place] = f"hoistcheck.unsigned.{number}.{place}"
            moved = np.asarray(codes.view(np.uint8) ^ 128)
            graph.initializer.append(numpy_helper.from_array(moved, node.input[place]))
