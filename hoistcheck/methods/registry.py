"""The methods. To add one, write a subclass of `Method` and list it here."""

from typing import Any

from hoistcheck.methods.after_gather import AfterGather
from hoistcheck.methods.base import Method
from hoistcheck.methods.compiler import LeftToCompiler
from hoistcheck.methods.fused import Fused
from hoistcheck.methods.just_in_time import JustInTime
from hoistcheck.methods.packed import Packed

METHODS: list[Method[Any]] = [
    AfterGather(),
    Packed(),
    Fused(),
    JustInTime(),
    LeftToCompiler(),
]
"""Of two that cost the same, `auto` takes the first."""


def method_named(name: str) -> Method[Any]:
    return next(method for method in METHODS if method.name == name)
