"""Lowering both ways of a condition that only a call can tell."""

from collections.abc import Callable, Hashable, Sequence

from hoistcheck.frontend.onnx.nodes import Value
from hoistcheck.lowering import control, sizes
from hoistcheck.lowering.errors import LoweringError, MisfitError, UnsupportedError
from hoistcheck.lowering.program import current
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor

Way = Callable[[], list[Value]]


class RanksDifferError(LoweringError):
    """A value's rank depends on a condition. What follows it must be lowered for each way."""

    def __init__(self, condition: Size, ranks: Sequence[Sequence[int]] = ()) -> None:
        super().__init__("the rank of its result depends on the call")
        self.condition = condition
        """The likelier way."""
        self.ranks = ranks
        """The results' ranks if the condition holds, and if not."""


def both_ways(condition: Size, then: Way, otherwise: Way, key: Hashable) -> list[Value]:
    """Returns the results of one way or the other.

    If one way can never fit, the other is taken, and the call checks the condition.
    """
    program, condition = current(), sizes.resolved(condition)
    if isinstance(condition, int):
        return then() if condition else otherwise()
    layer, subject, since = program.layer, program.subject, sizes.next_serial()
    arms: list[control.Arm] = []
    values: list[list[Value]] = []

    def written(way: Way) -> list[Tensor]:
        values.append(way())
        return flattened(values[-1])

    for holds, way, other in ((1 - condition, otherwise, then), (condition, then, otherwise)):
        try:
            arms.append(control.arm(holds, lambda way=way: written(way), (key, len(arms))))  # type: ignore[misc]
        except MisfitError as error:
            program.layer, program.subject = layer, subject
            program.require(1 - holds, f"the other way cannot run, as {error}")
            return other()
    program.layer, program.subject = layer, subject
    if [_form(each) for each in values[0]] != [_form(each) for each in values[1]]:
        raise UnsupportedError("its branches give sequences of different lengths")
    ranks = [[each.rank for each in arm.results] for arm in arms[::-1]]
    if ranks[0] != ranks[1]:
        raise RanksDifferError(condition, ranks)
    return regrouped(control.branch(condition, arms[1], arms[0], since), values[0])


def flattened(values: Sequence[Value]) -> list[Tensor]:
    return [
        x for each in values for x in (each if isinstance(each, tuple) else filter(None, [each]))
    ]


def regrouped(flat: Sequence[Tensor], like: Sequence[Value]) -> list[Value]:
    """Undoes `flattened`."""
    rest = iter(flat)
    return [
        tuple(next(rest) for _ in each) if isinstance(each, tuple) else each and next(rest)
        for each in like
    ]


def _form(value: Value) -> object:
    return len(value) if isinstance(value, tuple) else (value is None and "empty") or "tensor"
