"""A weight as the matrix that a GEMM reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hoistcheck.expr.evaluation import Array, Data, joined, slabs
from hoistcheck.expr.indices import Axes, atoms, extent
from hoistcheck.expr.terms import Term


@dataclass(frozen=True)
class Matrix:
    """A weight's term, with a column for each result and a row for each step of the sum."""

    term: Term
    batch: Axes
    columns: Axes
    segments: Axes
    run: Axes
    """The inner axes of the depth, along which the inputs lie side by side."""

    @property
    def depth(self) -> Axes:
        return self.segments + self.run

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The batch, the columns and the depth."""
        batch, columns, depth = (extent(a).factor for a in (self.batch, self.columns, self.depth))
        return batch, columns, depth

    def values(
        self, term: Term, data: Data, block: int = 1, store: Callable[[Array], Array] = np.asarray
    ) -> Array:
        """Returns [batch, columns, blocks] of a term that is the same within each block of rows.

        `store` is applied to [columns, blocks] for some columns at a time.
        """
        (batch, columns, depth), outer = self.shape, list(atoms(self.depth))
        while outer and extent(outer).factor * block > depth:
            outer.pop()
        parts = slabs(term, (*self.batch, *self.columns, *outer), data)
        stored = (store(each.reshape(-1, depth // block)) for each in parts)
        return joined(stored, batch * columns).reshape(batch, columns, -1)
