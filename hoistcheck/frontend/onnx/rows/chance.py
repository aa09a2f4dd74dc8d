"""Random operators. They follow their distributions, but not onnxruntime's sequence of numbers."""

import zlib

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.lowering import chance, maths, moves, reductions, tensors
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import BOOL, F32, I32, Element
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import elementwise, full
from hoistcheck.lowering.tensors import Shape, Tensor

RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
"""The operators whose results no other runtime repeats. So does a Dropout in training."""


def _seed(node: Node) -> int:
    return zlib.crc32(repr(node.get("seed")).encode())


def _form(node: Node) -> tuple[Shape, Element]:
    if node.source.op_type.endswith("Like"):
        return node[0].shape, node.element("dtype", node[0].element)
    shape = tuple(node.required("shape"))
    tensors.require_room(shape)
    return shape, node.element("dtype", F32)


def _uniforms(node: Node, shape: Shape) -> Tensor:
    return chance.drawn(shape, _seed(node), lambda first, _: first)


def _uniform(node: Node) -> Tensor:
    (shape, element), low, high = _form(node), node.get("low", 0.0), node.get("high", 1.0)
    return elementwise(
        lambda share: cast(share * (high - low) + low, element), _uniforms(node, shape)
    )


def _normal(node: Node) -> Tensor:
    (shape, element), mean, scale = _form(node), node.get("mean", 0.0), node.get("scale", 1.0)
    return chance.drawn(
        shape, _seed(node), lambda *both: cast(chance.normal(*both) * scale + mean, element)
    )


def _bernoulli(node: Node) -> Tensor:
    x, element = node[0], node.element("dtype", node[0].element)
    return elementwise(
        lambda share, p: cast(share < cast(p, F32), element), _uniforms(node, x.shape), x
    )


def _multinomial(node: Node) -> Tensor:
    """The greatest of the log-probabilities plus Gumbel's noise has their distribution."""
    x = moves.unsqueeze(node[0].require_rank(2), 1)
    shares = _uniforms(node, (x.shape[0], node.get("sample_size", 1), x.shape[2]))
    noisy = elementwise(
        lambda share, logit: cast(logit, F32) - maths.log(-maths.log(share)), shares, x
    )
    return converted(
        reductions.position_of_extreme(noisy, 2, largest=True), node.element("dtype", I32)
    )


def _dropout(node: Node) -> list[Tensor]:
    x, training, seed = node[0], node.optional(2), _seed(node)
    node.ignore("ratio", "is_test", 1)
    if training is None or (training.numbers is not None and not training.numbers.any()):
        return [x, full(x.shape, 1, BOOL if node.opset >= 10 else x.element)]
    ratio = node.optional(1) or tensors.constant(0.5, F32)
    ratio, training = (moves.reshape(each, ()) for each in (ratio, training))
    dropped = elementwise(lambda share, is_on: where(is_on, cast(share, F32), 0), ratio, training)
    kept = elementwise(Scalar.__ge__, chance.drawn(x.shape, seed, lambda first, _: first), dropped)

    def formula(each: Scalar, is_kept: Scalar, share: Scalar) -> Scalar:
        real = widened(each)
        return cast(real * cast(is_kept, real.element) / cast(1 - share, real.element), x.element)

    return [elementwise(formula, x, kept, dropped), kept]


ROWS = {
    "Bernoulli": Row(_bernoulli),
    "Dropout": Row(_dropout),
    "Multinomial": Row(_multinomial),
    "RandomNormal": Row(_normal),
    "RandomNormalLike": Row(_normal),
    "RandomUniform": Row(_uniform),
    "RandomUniformLike": Row(_uniform),
}
