"""What a policy says to the methods. Reading this does not load MLIR."""

from dataclasses import dataclass
from enum import StrEnum


class Widen(StrEnum):
    """`auto`, and the built-in methods that other code refers to. Any registered name is valid."""

    AUTO = "auto"
    """Whichever of the others the cost model picks."""
    PACKED = "packed"
    """A kernel of our own reads the narrow data, stored in the order that it needs."""
    FUSED = "fused"
    """The consumer reads the narrow data itself."""
    JUST_IN_TIME = "just-in-time"
    """Into scratch, right before the consumer. The next layer reuses the space."""
    AFTER_GATHER = "after-gather"
    """Only the elements that a look-up takes."""
    COMPILER = "compiler"
    """As IREE's own fusion decides."""


class Activations(StrEnum):
    """What a matmul or a convolution does to an input of floats."""

    EXACT = "exact"
    INT8 = "int8"
    """Rounds it to 8 bits in small blocks, and multiplies in integers."""


@dataclass(frozen=True)
class Costs:
    """What widening adds to a call on a CPU, in nanoseconds.

    Some defaults are estimates. `bench.calibrate` measures a machine's own.
    """

    scratch_ns: float = 0.25
    """For each element that is widened into scratch."""
    dispatch_ns: float = 270
    """For each further dispatch."""
    fused_ns: float = 0.0005
    """For each product with a weight that is converted a vector at a time.

    It measures as zero. A little more lets a budget rank such weights, by their reuse.
    """
    fused_tile_ns: float = 0.0014
    """For each product of a matmul whose weight is also scaled, a tile at a time."""
    fused_row_ns: float = 0.1
    """For each product of a matmul with one row, where no other row shares the conversion."""
    fused_scalar_ns: float = 0.037
    """For each product of a matmul whose weight is converted an element at a time."""
    fused_conv_ns: float = 2.2
    """The same for a convolution, as with NCHW images."""
    packed_ns: float = 0.04
    """For each element that a kernel widens, which it does once for about 60 rows."""
    loops_ns: float = 0.05
    """For each product of a matmul that IREE's own loops compute, over a kernel's time."""
    loops_conv_ns: float = 0.5
    """The same for a convolution."""
    dynamic_reuse: int = 32
    """The rows that a matmul is taken to have when their number is dynamic."""

    def through_scratch(self, elements: int) -> float:
        """Returns what a dispatch of its own takes to widen this many elements."""
        return elements * self.scratch_ns + self.dispatch_ns
