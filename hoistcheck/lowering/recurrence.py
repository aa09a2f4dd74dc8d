"""All the steps of a recurrent layer as one dispatch, with a workgroup for each batch entry.

The input's share of every step is one product beforehand. A step then multiplies its hidden state
by a weight that is stored in panels, and applies its gates, both in vectors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hoistcheck.lowering import moves, procedures, scalars, tensors
from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import INDEX
from hoistcheck.lowering.procedures import Buffer, Procedure
from hoistcheck.lowering.program import current
from hoistcheck.lowering.scalars import Operand, Scalar, where
from hoistcheck.lowering.structured import elementwise, full, owned
from hoistcheck.lowering.tensors import Tensor

_LANES = 16
"""LLVM splits vectors that are wider than the target's."""
_PANEL = 64
_SUMS = 8


@dataclass(frozen=True)
class Weight:
    """What multiplies the hidden state: [gates * size, size]."""

    matrix: Tensor
    scale: Tensor | None = None
    """If the matrix holds bytes, a factor for each row. The state is then rounded to 8 bits too."""
    zero: Tensor | None = None


class Step:
    """One step of one batch entry. A gate goes by its number, and a place is within the gate."""

    def __init__(
        self,
        code: Procedure,
        row: Scalar,
        weight: Weight,
        states: Sequence[Tensor],
        vectors: Sequence[Tensor],
    ) -> None:
        """The weight's matrix is in panels: [panels, size, rows of a panel]."""
        count, self._size, panel = weight.matrix.shape
        (self._panel,), width = tensors.fixed([panel]), count * panel
        self._code, self._panels = code, code.input(weight.matrix)
        self._scales, self._zeros = (
            code.input(x) if x else None for x in (weight.scale, weight.zero)
        )
        self._lanes = min(self._panel, _LANES)
        self._real = states[0].element
        self._own, self._spare = row * self._size, row * (width + self._size)
        self._states = [code.updated(each) for each in states]
        self._scratch = code.output((states[0].shape[0], width + self._size), self._real)
        self._vectors = list(map(code.input, vectors))
        self.inputs: Callable[[int, Scalar], Scalar]
        """Reads the input's share of a gate."""

    def places(self) -> Iterator[Scalar]:
        """Yields once. The body of the caller's loop runs for each vector of a gate."""
        with self._code.each(self._size // self._lanes) as number, self._code.vectors(self._lanes):
            yield number * self._lanes

    def state(self, number: int, place: Scalar) -> Scalar:
        return self._states[number][self._own + place]

    def set_state(self, number: int, place: Scalar, value: Scalar) -> None:
        self._states[number][self._own + place] = value

    def vector(self, number: int, gate: int, place: Scalar) -> Scalar:
        """Reads a bias or the like, which has an element for each place of each gate."""
        return self._vectors[number][place + gate * self._size]

    def product(self, gate: int, place: Scalar) -> Scalar:
        return self._scratch[self._spare + place + (1 + gate) * self._size]

    def multiply(self, gates: range, factor: Callable[[Scalar], Scalar] | None = None) -> None:
        """Works out the product of some gates' weights and the hidden state, or another factor."""
        for place in self.places():
            self._scratch[self._spare + place] = factor(place) if factor else self.state(0, place)
        code, panel, scales, zeros = self._code, self._panel, self._scales, self._zeros
        step = self._round() if scales else None
        # Narrow panels are taken several at a time, or each sum would wait for its last step.
        count = len(gates) * self._size // panel
        most = (
            _SUMS * self._lanes // panel if isinstance(count, int) and current().is_for_cpu else 1
        )
        together = max(n for n in range(1, most + 1) if n == 1 or count % n == 0)
        places = [(n, lane) for n in range(together) for lane in range(0, panel, self._lanes)]
        with code.each(count // together) as turn:
            number = turn * together + gates.start * self._size // panel
            starts = [(number + n) * panel + lane for n, lane in places]
            with code.vectors(self._lanes):
                sums = [code.variable(scalars.known(0, self._real)) for _ in starts]
                centres = [cast(zeros[at], self._real) if zeros else 0 for at in starts]
                with code.each(self._size) as depth:
                    x = code.spread(self._scratch, self._spare + depth)
                    first = (number * self._size + depth) * panel
                    for (n, lane), total, centre in zip(places, sums, centres, strict=True):
                        held = self._panels[first + (n * self._size * panel + lane)]
                        weight = cast(held, self._real) - centre
                        total.set(code.multiply_add(x, weight, total.get()))
                for at, total in zip(starts, sums, strict=True):
                    scaled = (
                        total.get() * (code.spread(step, 0) * scales[at])
                        if step and scales
                        else total.get()
                    )
                    self._scratch[self._spare + self._size + at] = scaled

    def _round(self) -> Buffer:
        """Leaves the factor in whole steps of DynamicQuantizeLinear's grid. Returns that step."""
        code, nothing = self._code, scalars.known(0, self._real)
        low, high = code.variable(nothing), code.variable(nothing)
        with code.each(self._size) as place:
            x = self._scratch[self._spare + place]
            low.set(where(x < low.get(), x, low.get()))
            high.set(where(x > high.get(), x, high.get()))
        step = code.variable(where(high.get() > low.get(), (high.get() - low.get()) / 255, 1))
        zero = code.variable(round_to_even(-low.get() / step.get()))
        for place in self.places():
            centre = code.spread(zero.cell, 0)
            steps = round_to_even(self._scratch[self._spare + place] / code.spread(step.cell, 0))
            self._scratch[self._spare + place] = (steps + centre).max(0).min(255) - centre
        return step.cell


def run(
    cell: Callable[[Step], None],
    given: Tensor,
    weight: Weight,
    starts: Sequence[Tensor],
    vectors: Sequence[Tensor] = (),
    lengths: Tensor | None = None,
    *,
    is_backwards: bool = False,
) -> list[Tensor]:
    """Returns each step's hidden state, and the final states. Past an entry's length, both are 0.

    `given` is the input's share, [steps, batch, gates * size]. The first state is the hidden one.
    """
    (length, batch, width), size = given.shape, weight.matrix.shape[1]
    if given.is_empty:
        return [tensors.nothing((length, batch, size), given.element), *starts]
    widest = _PANEL if current().is_for_cpu else 1
    panel = math.gcd(size, widest) if isinstance(size, int) else 1
    panels = moves.transpose(moves.reshape(weight.matrix, (width // panel, panel, size)), (0, 2, 1))
    states = list(map(owned, starts))
    room = lengths and owned(full((length, batch, size), 0, given.element))
    with procedures.writing("recurrence", batch) as (code, row):
        every = code.updated(room) if room else code.output((length, batch, size), given.element)
        step = Step(code, row, replace(weight, matrix=panels), states, vectors)
        shares = code.input(given)
        count: Operand = (
            cast(code.input(lengths)[row].clamp(0, length), INDEX) if lengths else length
        )
        with code.each(count) as number:
            entry = (
                scalars.index(0).like(count) - number - 1 if is_backwards else number
            ) * batch + row
            step.inputs = lambda gate, place: shares[entry * width + gate * size + place]
            cell(step)
            for place in step.places():
                every[entry * size + place] = step.state(0, place)
    every_state, *finals, _ = code.results
    if lengths:
        counts = moves.unsqueeze(lengths, 1)
        finals = [elementwise(lambda n, x: where(n > 0, x, 0), counts, each) for each in finals]
    return [every_state, *finals]
