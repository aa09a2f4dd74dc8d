"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir

from hoistcheck.frontend.onnx.nodes import Node, Row, Value
from hoistcheck.frontend.onnx.splitting import both_ways
from hoistcheck.lowering import control, moves, readback, sizes, tensors
from hoistcheck.lowering.elements import BOOL
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.program import current, require_equal
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import full, owned
from hoistcheck.lowering.tensors import Tensor

Iteration = Callable[[Size, Sequence[Value]], tuple[Size, Sequence[Value]]]
"""Takes its number and the states. Returns whether to go on, the new states, and what it adds."""

_MOST_UNROLLED = 256
_NO_LIMIT = 2**31 - 1


def _if(node: Node) -> list[Value]:
    then, otherwise = node.required("then_branch"), node.required("else_branch")
    if len(then.outputs) != len(otherwise.outputs):
        raise MisfitError("its branches differ in their number of results")
    condition = readback.read_truth(node[0], "condition")
    return both_ways(
        condition,
        lambda: node.scope.run(then, []),
        lambda: node.scope.run(otherwise, []),
        node.source,
    )


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    found = [each for each in values if isinstance(each, Tensor)]
    if len(found) < len(values):
        raise UnsupportedError("it carries a sequence for a number of iterations that is not fixed")
    return found


def _iterate(
    most: Size | None, going: Size, states: Sequence[Value], iteration: Iteration
) -> list[Value]:
    """Returns the final states, and then what the iterations added, stacked."""
    count = len(states)
    if (
        not all(isinstance(each, Tensor) for each in states)
        and isinstance(most, int)
        and 0 < most <= _MOST_UNROLLED
    ):
        with suppress(UnsupportedError):
            return _unrolled(most, going, states, iteration)
    # A first writing, which is thrown away, tells what an iteration adds.
    program, since = current(), sizes.next_serial()
    readback.report_faults()
    with program.inside(program.nested()):
        number = sizes.new_symbol("the iteration")
        program.bind(number, "%unused")
        trial = [Tensor(x.element, x.shape, "%unused") for x in _tensors(states)]
        again, results = iteration(number, trial)
        added = [Tensor(each.element, each.given_shape) for each in _tensors(results[count:])]
    is_counted = most is not None and going == again == 1

    def room(like: Tensor) -> Tensor:
        shape = [
            size if all(s.serial < since for s in sizes.symbols_in(size)) else None
            for size in like.shape
        ]
        if is_counted and most is not None and None not in shape:
            return owned(full((sizes.maximum(most, 0), *like.shape), 0, like.element))
        return tensors.nothing((0, *(0 if size is None else size for size in shape)), like.element)

    rooms = list(map(room, added))

    def step(number: Size, carried: Sequence[Tensor]) -> tuple[Size, Sequence[Tensor]]:
        again, results = iteration(number, carried[:count])
        stacks = []
        for stack, start, new in zip(
            carried[count:], rooms, _tensors(results[count:]), strict=True
        ):
            row = moves.unsqueeze(new, 0)
            if start.shape[0] == 0:
                stacks.append(
                    moves.concatenate([moves.reshape(stack, (number, *new.shape)), row], 0)
                )
            else:
                stacks.append(
                    moves.put(
                        stack,
                        moves.with_shape(row, (1, *stack.shape[1:])),
                        (number, *[0] * new.rank),
                    )
                )
        return again, [*_tensors(results[:count]), *stacks]

    return list(control.repeat(most, going, [*_tensors(states), *rooms], step))


def _unrolled(most: int, going: Size, states: Sequence[Value], iteration: Iteration) -> list[Value]:
    """A sequence has its length at compile time, so a loop that carries one is written out."""
    rows = []
    for number in range(most):
        if going != 1:
            raise UnsupportedError("it may end early")
        going, results = iteration(number, states)
        states = results[: len(states)]
        rows.append(_tensors(results[len(states) :]))
    return [*states, *(moves.stack(each, 0) for each in zip(*rows, strict=True))]


def _loop(node: Node) -> list[Value]:
    body: ir.Graph = node.required("body")
    most = None if node.optional(0) is None else readback.read_one(node[0], "trip count")
    most = None if isinstance(most, int) and most >= _NO_LIMIT else most
    going = 1 if node.optional(1) is None else readback.read_truth(node[1], "condition")
    states = [node.value(index) for index in range(2, len(node.values))]
    if len(body.inputs) != len(states) + 2 or len(body.outputs) <= len(states):
        raise MisfitError("its body does not take or give its states")
    # Exporters declare these two as scalars or as vectors of one element.
    counter, truth = ((1,) * min(len(each.shape or ()), 1) for each in body.inputs[:2])

    def iteration(number: Size, carried: Sequence[Value]) -> tuple[Size, Sequence[Value]]:
        given = moves.reshape(tensors.from_sizes(number), counter), full(truth, 1, BOOL)
        again, *results = node.scope.run(body, [*given, *carried])
        return readback.read_truth(_tensors([again])[0], "condition"), results

    return _iterate(most, going, states, iteration)


def _scan(node: Node) -> list[Value]:
    if node.opset < 9:
        raise UnsupportedError("it has the batches of opset 8")
    body, scanned = node.required("body"), node.required("num_scan_inputs")
    states, sources = node.inputs[:-scanned], node.inputs[-scanned:]
    added = len(body.outputs) - len(states)
    axes, backwards = (
        node.get(f"scan_input_{name}") or [0] * scanned for name in ("axes", "directions")
    )
    targets, reverses = (
        node.get(f"scan_output_{name}") or [0] * added for name in ("axes", "directions")
    )
    if {len(axes), len(backwards), len(sources)} != {scanned} or {len(targets), len(reverses)} != {
        added
    }:
        raise MisfitError("its axes or directions do not fit its body")
    sources = [moves.move_axis(x, axis, 0) for x, axis in zip(sources, axes, strict=True)]
    for each in sources:
        length = require_equal(sources[0].shape[0], each.shape[0])

    def iteration(number: Size, carried: Sequence[Value]) -> tuple[Size, Sequence[Value]]:
        pairs = zip(sources, backwards, strict=True)
        rows = [moves.entry(x, 0, length - 1 - number if back else number) for x, back in pairs]
        return 1, node.scope.run(body, [*carried, *rows])

    results = _tensors(_iterate(length, 1, states, iteration))
    stacks = zip(results[len(states) :], targets, reverses, strict=True)
    return [
        *results[: len(states)],
        *(moves.move_axis(moves.reverse(x, 0) if back else x, 0, axis) for x, axis, back in stacks),
    ]


ROWS = {
    "If": Row(_if),
    "Loop": Row(_loop, "a sequence as a state, unless the number of iterations is fixed"),
    "Scan": Row(_scan, "opset 8"),
}
