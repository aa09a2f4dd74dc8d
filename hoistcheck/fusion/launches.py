"""A kernel in its place in a function, with all that is needed to write it."""

from dataclasses import dataclass, field

from hoistcheck.codegen.attention import Attention
from hoistcheck.codegen.gemm import Gemm
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.codegen.rounding import Rounding
from hoistcheck.codegen.schedules import Tile
from hoistcheck.expr.indices import Axes, Index, Indices, atoms, logical_order
from hoistcheck.expr.terms import bits_of
from hoistcheck.fusion.plans import KernelPlan, Kind, Layout, Unfused
from hoistcheck.fusion.weights import KernelWeight
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.names import describe_location
from hoistcheck.layouts.packing import Packing
from hoistcheck.lifting.tensors import Permuted, Tensors


@dataclass(frozen=True)
class Request:
    """A use of a weight for which the policy chose a kernel."""

    weight: KernelWeight
    tile: Tile | None
    candidate: str
    use: str
    rounds: bool = False
    """Whether the kernel is to round its input to 8 bits."""
    simulates: bool = False
    """Whether it does so only if the candidate's switch is on, and then multiplies in floats."""


@dataclass(frozen=True)
class Launch:
    """A call of a kernel, which stands where the last of its ops does."""

    kind: Kind
    kernel: Gemm | Pointwise | Attention | Rounding
    origin: Op
    """The op whose location it gets."""
    ops: tuple[Op, ...]
    indices: Indices = ()
    """Those of the last op's result."""
    order: Axes = ()
    """It stores its result row-major along these."""
    sizes: str = ""
    request: Request | None = None
    packing: Packing | None = None
    refused: tuple[Unfused, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.sizes}" if self.sizes else str(self.kind)

    @property
    def result(self) -> Node | None:
        """The tensor that it replaces. What is prepared for other kernels replaces none."""
        return None if self.kind is Kind.PREPARE else self.ops[-1].results[0]

    @property
    def is_permuted(self) -> bool:
        return atoms(self.order) != logical_order(self.indices)

    @property
    def plan(self) -> KernelPlan:
        gemm = self.kernel if isinstance(self.kernel, Gemm | Attention) else None
        ops = (self.origin, *(self.ops if self.result else ()))
        return KernelPlan(
            name=self.name,
            kind=self.kind,
            function=self.origin.function_name,
            layers=tuple(dict.fromkeys(map(layer_of, ops))),
            instruction_set=self.kernel.isa.name,
            activations=gemm.product.instruction.activations if gemm else None,
            rounds_in=gemm.rounded.size if isinstance(gemm, Gemm) and gemm.rounded else None,
            instruction=gemm.product.instruction.name if gemm else None,
            schedule=gemm.schedule if gemm else None,
            use=self.request.use if self.request else None,
            layout=_layout(self.packing) if self.packing else None,
            refused=self.refused,
        )


@dataclass
class Kernels:
    """The kernels of one module, in program order."""

    tensors: Tensors
    isa: InstructionSet
    boundaries: set[Node]
    """The tensors that no kernel computes again: the stored ones, and other kernels' results."""
    launches: list[Launch] = field(default_factory=list)
    deferred: dict[Op, tuple[Op, ...]] = field(default_factory=dict)
    """For a convolution, the ops before it that are done while its input is padded."""
    left_to_iree: list[Unfused] = field(default_factory=list)

    def add(self, launch: Launch) -> None:
        self.launches.append(launch)
        if launch.result:
            self.boundaries.add(launch.result)
        if launch.result and launch.is_permuted:
            dims = tuple(logical_order((index,)) for index in launch.indices)
            offset = Index.over(atoms(launch.order))
            self.tensors.permuted[launch.result] = Permuted(launch.kernel.output, offset, dims)


def layer_of(op: Op) -> str:
    return describe_location(op.handle.location)


def _layout(packing: Packing) -> Layout:
    panels = packing.panels
    buffers = [section.buffer for section in (panels.codes, *panels.sides.values())]
    size = sum(each.size.factor * bits_of(each.type) // 8 for each in buffers)
    sides = tuple(section.coding.name for section in panels.sides.values())
    return Layout(packing.coding, panels.width, sides, panels.block, size)
