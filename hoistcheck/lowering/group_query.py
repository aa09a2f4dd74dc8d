"""Calls the CPU's kernel for causal attention over a cache."""

from collections.abc import Mapping
from typing import Any

from hoistcheck.codegen.group_query import GroupQuery, TensorType, group_query_attention
from hoistcheck.lowering import control
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor
from hoistcheck.toolchain.targets import Target

_WIDEST_HEAD = 256


def takes_heads_of(size: int) -> bool:
    """The kernel keeps whole heads on the stack."""
    return size % 8 == 0 and 0 < size <= _WIDEST_HEAD


def attend(
    inputs: Mapping[str, Tensor], room: Size, target: Target, **settings: Any
) -> list[Tensor]:
    """Returns the result, and caches of `room` positions. `GroupQuery` explains the others."""
    types = {
        name: TensorType(x.element.mlir, tuple(n if isinstance(n, int) else None for n in x.shape))
        for name, x in inputs.items()
    }
    form, (batch, length, _) = GroupQuery(inputs=types, **settings), inputs["query"].shape
    cache = batch, form.key_heads, room, form.head_size
    shapes = (batch, length, form.query_heads * form.head_size), cache, cache
    elements = (inputs[name].element for name in ("query", "past_keys", "past_values"))
    results = list(zip(elements, shapes, map(str, form.results), strict=True))
    return control.call(group_query_attention(form, target), list(inputs.values()), results)
