"""Gives an excerpt new types, and made-up data in place of the model's."""

from collections.abc import Mapping
from math import isfinite, prod

import numpy as np

from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Attribute, Operation, Type
from hoistcheck.ir.types import element_bits, shape_of
from hoistcheck.ir.walking import children, nested_ops, number_in

_FEW = 16
"""An integer tensor of up to so many elements is likely to hold shifts or indices."""


def make_up_data(module: Operation, types: Mapping[Type, Type]) -> None:
    """Replaces every tensor, parameter name and fraction. Equal values stay equal.

    Whole scalars stay, as they are masks, shifts and the like.
    """
    made: dict[Attribute, Attribute] = {}
    for op in nested_ops(module):
        arguments = (a for region in op.regions for block in region.blocks for a in block.arguments)
        for value in (*op.results, *arguments):
            value.set_type(types.get(value.type, value.type))
        for name in ("value", "initial_value"):
            if name in op.attributes:
                old = op.attributes[name]
                if old not in made:
                    made[old] = _replacement(old, types.get(old.type, old.type), len(made))
                op.attributes[name] = made[old]
        if op.name == "util.global":
            type_ = mlir.TypeAttr(op.attributes["type"]).value
            op.attributes["type"] = mlir.TypeAttr.get(types.get(type_, type_))
        elif op.name == "tensor.expand_shape":
            op.attributes["static_output_shape"] = mlir.DenseI64ArrayAttr.get(shape_of(op.result))
    function = children(module)[-1]
    inputs = [value.type for value in function.regions[0].blocks[0].arguments]
    results = [value.type for value in children(function)[-1].operands]
    function.attributes["function_type"] = mlir.TypeAttr.get(mlir.FunctionType.get(inputs, results))


def _replacement(old: Attribute, type_: Type, seed: int) -> Attribute:
    if constants.parameter_name(old):
        return Attribute.parse(f'#flow.parameter.named<"model"::"w{seed}"> : {type_}')
    if constants.holds_data(old):
        return Attribute.parse(f"dense<{_random(mlir.ShapedType(type_), seed)}> : {type_}")
    if isinstance(old, mlir.DenseElementsAttr):
        scalar = old.get_splat_value()
        return mlir.DenseElementsAttr.get_splat(type_, _replacement(scalar, scalar.type, seed))
    number = number_in(old)
    if isinstance(number, float) and isfinite(number) and not number.is_integer():
        return mlir.FloatAttr.get(type_, (2 * seed + 3) / 256)
    return old


def _random(type_: mlir.ShapedType, seed: int) -> object:
    """Returns nested lists of numbers that the type can hold, not all the same."""
    count, bits = prod(type_.shape), element_bits(type_.element_type)
    is_float = isinstance(type_.element_type, mlir.FloatType)
    limit = 1 << max(bits - 1, 1)
    if is_float or bits > 8 or count <= _FEW:
        limit = min(limit, 8)
    numbers = np.random.default_rng(seed).integers(0, limit, count)
    numbers[:2] = (0, 1)[:count]
    return ((numbers + 1) / 2 if is_float else numbers).reshape(type_.shape).tolist()
