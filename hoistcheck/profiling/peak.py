"""Measures how fast this machine can multiply and read, with kernels that IREE runs."""

import struct
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from hoistcheck.artifacts import elements
from hoistcheck.codegen.builder import Signature, Value
from hoistcheck.codegen.instruction_sets import Dot, InstructionSet, instruction_set_for
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.profiling.recording import record_calls
from hoistcheck.profiling.records import Peak
from hoistcheck.runtime.requests import RunModule, Tensor
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import PARTITIONING, Flags
from hoistcheck.toolchain.targets import host_flags, resolve_target

_ARITHMETIC = {"multiply_128": (24, 4), "multiply_256": (12, 8), "multiply_512": (12, 16)}
"""Accumulators and their lanes. One of these fills the pipelines of NEON, AVX2 or AVX-512."""
_READING = {"read_one": 1, "read_four": 4}
"""The streams that each workgroup reads at once."""
_GROUPS = 64
_PRODUCTS = 3 << 25
_ELEMENTS = 1 << 26
"""256 MiB of f32, to exceed the caches."""
_PARTS = 16
"""It is read in parts, short enough for some to run without an interruption."""
_CALLS = 3


def measure_peak(compiler: Compiler, driver: str, folder: Path, timeout: float) -> Peak:
    """Returns the best rates of several short runs, as anything else only slows one down."""
    template = (files(__package__) / "peak.mlir.jinja").read_text(encoding="utf-8")
    environment = Environment(undefined=StrictUndefined, trim_blocks=True)
    source, module = folder / "peak.mlir", folder / "peak.vmfb"
    flags = [*host_flags(Flags()), f"--{PARTITIONING}=debug"]
    machine = instruction_set_for(resolve_target(compiler, Flags(tuple(flags))))
    dot = machine and (machine.quads or machine.pairs)
    text = environment.from_string(template).render(
        arithmetic=_ARITHMETIC,
        dots=machine and dot and _Dots(machine, dot),
        reading=_READING,
        groups=_GROUPS,
        products=_PRODUCTS,
        elements=_ELEMENTS,
        parts=_PARTS,
    )
    source.write_text(text, encoding="utf-8")
    compiler.run([str(source), *flags, "-o", str(module)], source.name, show=False)
    job = RunModule(
        path=str(module),
        driver=driver,
        function="main",
        asynchronous=False,
        inputs=(Tensor(elements.to_code("f32"), (), struct.pack("f", 1)),),
        archives=(),
        seconds=None,
    )
    calls = record_calls(job, _CALLS, timeout)
    spans = [span for call in calls for each in call.submissions for span in each.dispatches]

    def least(*exports: str) -> float:
        return min(span.end - span.start for span in spans if span.export in exports)

    return Peak(
        2 * _PRODUCTS / least(*_ARITHMETIC),
        4 * _ELEMENTS / _PARTS / least(*_READING),
        2 * _PRODUCTS * dot.group / least("dots") if dot else None,
    )


class _Dots:
    """Writes the kernels' own integer product for the template."""

    def __init__(self, machine: InstructionSet, dot: Dot) -> None:
        self._machine, self._dot, self._signature = machine, dot, Signature()
        self.lanes = machine.lanes
        self.count = 12 if machine.lanes == 8 else 24

    def step(self, number: int) -> str:
        """The sum is a factor too, or LLVM would take the product out of the loop."""
        code, floats = Vectors(self._signature, self._machine), vector(self.lanes, "f32")
        old, start = (
            code.bitcast(Value(name, floats), self.lanes, "i32")
            for name in (f"%old{number}", "%start0")
        )
        new = code.dot(self._dot, old, start, old)
        return f"{code}\n%new{number} = vector.bitcast {new} : {new.type} to {floats}"
