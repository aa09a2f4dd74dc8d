"""What the host must learn from the device: values that give sizes, and values that are invalid.

Reading a value waits for all the dispatches before it. So an invalid value does not stop the call
at once: the op is made safe against it, and the host hears of it at the next wait or at the end.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hoistcheck.lowering import scalars, sizes, structured, tensors
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import BOOL, I32, I64
from hoistcheck.lowering.errors import ABOUT_VALUES, MisfitError, UnsupportedError
from hoistcheck.lowering.program import Check, current
from hoistcheck.lowering.scalars import Body, Scalar, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import Formula, Reduction
from hoistcheck.lowering.tensors import Tensor

_LIMIT = tensors.LARGEST_SIZE + 1
_MOST_READ = 256


def read(x: Tensor, what: str) -> list[Size]:
    """Returns the elements of a small tensor as sizes. Those from the device are cut to 32 bits."""
    if x.numbers is not None:
        return [int(number) for number in np.nan_to_num(x.numbers).flat]
    if x.data is not None:
        return [sizes.resolved(size) for size in x.data.flat]
    count = x.count
    if not isinstance(count, int) or count > _MOST_READ:
        raise UnsupportedError(f"the length of its {what} is not fixed")
    found = current().once((x, "read"), lambda: _read(x, count, what))
    return list(map(sizes.resolved, found))


def read_one(x: Tensor, what: str) -> Size:
    current().require(sizes.equal(x.count, 1), f"its {what} must be one number")
    return read(current().once((x, "scalar"), lambda: structured.view(x, ())), what)[0]


def _read(x: Tensor, count: int, what: str) -> list[Size]:
    def narrowed(element: Scalar) -> Scalar:
        if element.element.is_float:
            element = widened(element).clamp(-(2.0**40), 2.0**40)
        elif element.element.bits < 32 or element.element == I32:
            return cast(element, I32)
        elif element.element.kind == "unsigned":
            element = element.min(_LIMIT)
        return cast(cast(element, I64).clamp(-_LIMIT, _LIMIT), I32)

    program = current()
    words = structured.elementwise(narrowed, structured.view(x, (count,)))
    report_faults()
    found = []
    for number in range(count):
        name = f"the {what} of {program.subject}" + (f", element {number}" if count > 1 else "")
        found.append(_extracted(words, [number], name))
    program.block.cut()
    return found


def _extracted(words: Tensor, indices: Sequence[int], name: str) -> Size:
    program = current()
    at = ", ".join(map(program.index, indices))
    (word,) = program.emit(f"tensor.extract {words.value}[{at}] : {words.type}")
    symbol = sizes.new_symbol(name, words.limits)
    program.bind(symbol, program.emit(f"arith.index_cast {word} : i32 to index")[0])
    return symbol


def require_each(is_valid: Formula, *operands: Tensor, cause: str) -> None:
    """Fails the call unless a formula holds for every element."""
    program = current()
    message = f"{program.subject} {ABOUT_VALUES}: {cause}"
    if any(each.is_empty for each in operands) or _is_decided(is_valid, operands, cause):
        return
    block, (shape, accesses) = program.block, structured.broadcast(*operands)
    block.faults.append(message)
    # The greatest code wins, and it is the first fault that the caller should hear of.
    code = scalars.known(_LIMIT - len(block.faults), I32)
    start = tensors.result(block.fault_code, I32, ()) if block.fault_code else 0
    block.fault_code = structured.generic(
        (),
        accesses,
        lambda *elements: where(is_valid(*elements), 0, code),
        Reduction(shape, Scalar.max, start),
    ).name


def _is_decided(is_valid: Formula, operands: Sequence[Tensor], cause: str) -> bool:
    """Whether constants or ranges settle it, or leave only a condition on sizes."""

    def as_scalar(x: Tensor) -> Scalar:
        data = x.known if x.known is not None else x.numbers
        if data is not None and all(each.data is not None for each in operands):
            return scalars.known(data, x.element)
        return Scalar(x.element, "%unused", range=x.limits if x.element.is_integer else None)

    with scalars.within(Body()):
        verdict = is_valid(*map(as_scalar, operands)).known
    if verdict is None:
        return False
    holds = sizes.product(dict.fromkeys(tensors.as_objects(verdict).flat))
    if holds == 0:
        raise MisfitError(cause)
    current().check(Check(holds, f"{current().subject} {ABOUT_VALUES}: {cause}"))
    return True


def report_faults() -> None:
    """Waits for the checks on values so far, and fails the call if one has failed."""
    program = current()
    block = program.block
    if not block.faults:
        return
    words = replace(tensors.result(block.fault_code, I32, ()), range=(0, _LIMIT))
    code = _extracted(words, [], "a fault")
    block.cut()
    for number, message in enumerate(block.faults, 1):
        program.check(Check(1 - sizes.equal(code, _LIMIT - number), message))
    block.faults, block.fault_code = [], ""


def read_truth(x: Tensor, what: str) -> Size:
    truths = current().once(
        (x, "truths"), lambda: structured.elementwise(lambda element: cast(element, BOOL), x)
    )
    return read_one(truths, what)
