"""Measures how fast this machine can multiply and read, with kernels that IREE runs."""

import struct
from pathlib import Path

from hoistcheck.artifacts import elements
from hoistcheck.codegen.instruction_sets import PORTABLE, instruction_set_for
from hoistcheck.codegen.instructions import FMA
from hoistcheck.codegen.peak import PRODUCTS, READ_BYTES, peak_module
from hoistcheck.profiling.recording import record_calls
from hoistcheck.profiling.records import Peak
from hoistcheck.runtime.requests import RunModule, Tensor
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import PARTITIONING, Flags
from hoistcheck.toolchain.targets import host_flags, resolve_target

_CALLS = 3


def measure_peak(compiler: Compiler, driver: str, folder: Path, timeout: float) -> Peak:
    """Returns the best rates of several short runs, as anything else only slows one down."""
    source, module = folder / "peak.mlir", folder / "peak.vmfb"
    flags = [*host_flags(Flags()), f"--{PARTITIONING}=debug"]
    isa = instruction_set_for(resolve_target(compiler, Flags(tuple(flags))))
    dot = (isa.instruction(4) or isa.instruction(2)) if isa else None
    text = peak_module(isa or PORTABLE, [FMA, dot] if dot else [FMA])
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

    def least(name: str) -> float:
        return min(span.end - span.start for span in spans if span.export.startswith(name))

    return Peak(
        2 * PRODUCTS / least("f32"),
        READ_BYTES / least("read"),
        2 * PRODUCTS * dot.group / least("i32") if dot else None,
    )
