"""The device that a module is compiled for."""

import mmap
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

from hoistcheck.support.cpus import find_cpus
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import TARGETS, Flags

# The bindings have no class for a device attribute, so each is read in its printed form.
_BACKEND = re.compile(r'#hal\.executable\.target<"([^"]+)"')
_ARCHITECTURE = re.compile(r'target_triple = "([^"-]*)')
_GPU = re.compile(
    r"compute = +([\w|]+), storage = +([\w|]+).*?max_thread_count_per_workgroup = (\d+)"
)
_THREADS = 64
_LOCAL_BACKENDS = "iree-hal-local-target-device-backends"
_CHOOSE_CPU = (*TARGETS, _LOCAL_BACKENDS, "iree-llvmcpu-target-")


class TargetKind(StrEnum):
    """The kind of device that a module is compiled for."""

    CPU = "cpu"
    VMVX = "vmvx"
    GPU = "gpu"
    """Any other device, or a mix of devices."""


@dataclass(frozen=True)
class Target:
    """What iree-compile resolved the flags to. For several CPUs, it is what they have in common."""

    kind: TargetKind
    architecture: str = ""
    """LLVM's name, such as `x86_64` or `aarch64`. Empty unless all the code is for one."""
    features: frozenset[str] = frozenset()
    """LLVM's names, such as `avx2` or `dotprod`."""

    @property
    def is_cpu(self) -> bool:
        return self.kind is TargetKind.CPU


@dataclass(frozen=True)
class Gpu:
    """What all of a module's GPUs can do, in IREE's words."""

    is_spirv: bool
    """Whether the code is SPIR-V, as for Vulkan and Metal, rather than LLVM's."""
    compute: frozenset[str]
    """Such as `fp16` or `int64`."""
    storage: frozenset[str]
    """The widths that it can load and store, such as `b8`."""
    threads: int
    """The size that our kernels' workgroups have."""
    is_alone: bool = True
    """Whether the module is for no other kind of device."""

    @property
    def has_halves(self) -> bool:
        return self.compute >= {"fp16", "int16"}


def flag_names_target(flags: Flags) -> bool:
    """Does a flag say which device to compile for?"""
    return any(name in flags for name in TARGETS)


def module_names_target(path: Path, label: str) -> bool:
    """Does the module in an MLIR file say which device to compile for?"""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"hal.device") < 0:
            return False
    from hoistcheck.ir.mlir_io import opened, printed_devices

    with opened(path, label) as module:
        return "hal.device.targets" in module.attributes or bool(printed_devices(module))


def resolve_target(compiler: Compiler, flags: Flags) -> Target:
    """Returns the target that some flags name. The compiler is asked once what a CPU has."""
    return _resolved(compiler, Flags(tuple(w for w in flags if name_of(w).startswith(_CHOOSE_CPU))))


@cache
def _resolved(compiler: Compiler, flags: Flags) -> Target:
    """If the compiler refuses the flags, the compilation of the model will say so."""
    if (named := target_of((), flags)).kind is not TargetKind.CPU:
        return named
    words = [os.devnull, *flags, "--compile-to=preprocessing"]
    printed = compiler.attempt(words, capture_stdout=True).stdout
    return target_of([printed.decode(errors="replace")], flags)


def host_flags(flags: Flags) -> list[str]:
    """Returns the flags that complete `flags` to a local device, by default this host's CPU."""
    added = ["--iree-hal-target-device=local"]
    if _LOCAL_BACKENDS not in flags:
        added.append(f"--{_LOCAL_BACKENDS}=llvm-cpu")
    chosen = ("target-cpu", "target-cpu-features", "target-triple")
    on_cpu = "llvm-cpu" in flags.value(_LOCAL_BACKENDS, "llvm-cpu")
    if on_cpu and not any(f"iree-llvmcpu-{name}" in flags for name in chosen):
        added.append("--iree-llvmcpu-target-cpu=host")
    return added


def target_of(devices: Sequence[str], flags: Flags) -> Target:
    """Returns the target of a module with these devices. Lowering puts the flags' into it."""
    text = "\n".join(devices)
    backends = _BACKEND.findall(text)
    named = (name for flag in (_LOCAL_BACKENDS, *TARGETS) for name in flags.values(flag))
    kinds = set(backends) or set(named) - {"local"}
    if kinds != {"llvm-cpu"}:
        on_host = kinds and kinds <= {"llvm-cpu", "vmvx", "vmvx-inline"}
        return Target(TargetKind.VMVX if on_host else TargetKind.GPU)
    architectures = {name.replace("arm64", "aarch64") for name in _ARCHITECTURE.findall(text)}
    features = [frozenset(cpu.enabled) for cpu in find_cpus(text)]
    if len(architectures) != 1 or len(features) != len(backends):
        return Target(TargetKind.CPU)
    return Target(TargetKind.CPU, architectures.pop(), frozenset.intersection(*features))


def gpu_of(devices: Sequence[str]) -> Gpu | None:
    """Returns what the GPUs among a module's devices can do, if there are any."""
    text = "\n".join(devices)
    if not (found := _GPU.findall(text)):
        return None
    spirv = [name.endswith("-spirv") for name in _BACKEND.findall(text)]
    compute, storage = (
        frozenset.intersection(*(frozenset(each[n].split("|")) for each in found)) for n in (0, 1)
    )
    threads = min(_THREADS, *(int(each[2]) for each in found))
    is_alone = len(found) == len(spirv) and len(set(spirv)) == 1
    return Gpu(any(spirv), compute, storage, threads, is_alone)
