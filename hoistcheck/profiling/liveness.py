"""Which layer's data fills the scratch at each step of a call.

IREE packs the tensors of a command buffer into one allocation, where those that are not needed at
the same time share bytes. A tensor is recovered here as a range of such an allocation that is alive
from the step that writes it to the last that reads it. A result is alive from its allocation on.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

_ALLOCATION = "[allocation]"


@dataclass
class _Piece:
    """The bytes from `start` up to `end`, and the first and last step in which they are needed."""

    start: int
    end: int
    layer: str
    first: int
    last: int


@dataclass
class _Allocation:
    size: int
    layer: str
    transient: bool
    first: int
    pieces: list[_Piece] = field(default_factory=list)


class Memory:
    """Follows a call's allocations, reads and writes. It ignores the buffers of others."""

    def __init__(self) -> None:
        self.names: list[str] = []
        """A layer for each step."""
        self.allocated: list[int] = []
        """The bytes that are allocated during each step."""
        self._open: dict[Hashable, _Allocation] = {}
        self._closed: list[_Piece] = []

    def allocate(self, buffer: Hashable, size: int, layer: str, transient: bool) -> None:
        self._open[buffer] = _Allocation(size, layer, transient, first=len(self.names))

    def release(self, buffer: Hashable) -> None:
        if buffer not in self._open:
            return
        # The peak can lie between two steps, where one allocation comes before another's release.
        if any(each.first == len(self.names) for each in self._open.values()):
            self.begin_step(_ALLOCATION)
        allocation = self._open.pop(buffer)
        if allocation.transient:
            self._closed += allocation.pieces
            return
        pieces = allocation.pieces or [_Piece(0, allocation.size, allocation.layer, 0, 0)]
        self._closed += (replace(p, first=allocation.first, last=self._now) for p in pieces)

    def finish(self) -> None:
        """Ends the call."""
        for buffer in list(self._open):
            self.release(buffer)

    def begin_step(self, name: str) -> int:
        """Starts a step, and returns its number. Its reads must come before its writes."""
        self.names.append(name)
        self.allocated.append(sum(each.size for each in self._open.values()))
        return self._now

    def read(self, buffer: Hashable, offset: int | None, length: int | None, updates: bool) -> None:
        """Notes a read. One that `updates` may be of bytes that only an earlier tensor has set."""
        if buffer not in self._open or offset is None or length is None:
            return
        for piece in self._open[buffer].pieces:
            stale = updates and piece.first < piece.last
            if piece.start < offset + length and offset < piece.end and not stale:
                piece.last = self._now

    def write(self, buffer: Hashable, offset: int | None, length: int | None, layer: str) -> None:
        if buffer not in self._open or offset is None or not length:
            return
        allocation, end = self._open[buffer], offset + length
        pieces = [_Piece(offset, end, layer, self._now, self._now)]
        for old in allocation.pieces:
            before, after = (
                replace(old, end=min(old.end, offset)),
                replace(old, start=max(old.start, end)),
            )
            pieces += (piece for piece in (before, after) if piece.start < piece.end)
            lost = replace(old, start=max(old.start, offset), end=min(old.end, end))
            if allocation.transient and lost.start < lost.end and old.first < self._now:
                self._closed.append(replace(lost, last=min(old.last, self._now - 1)))
        allocation.pieces = pieces

    def live(self) -> list[int]:
        """Returns the bytes that are alive in each step."""
        changes = [0] * (len(self.names) + 1)
        for piece in self._closed:
            changes[piece.first] += piece.end - piece.start
            changes[piece.last + 1] -= piece.end - piece.start
        return list(accumulate(changes[:-1]))

    def alive_in(self, step: int) -> Iterator[tuple[str, int]]:
        """Yields each layer that has data alive in a step, and its bytes, largest first."""
        sizes: Counter[str] = Counter()
        for piece in self._closed:
            if piece.first <= step <= piece.last:
                sizes[piece.layer] += piece.end - piece.start
        yield from sizes.most_common()

    @property
    def _now(self) -> int:
        return len(self.names) - 1
