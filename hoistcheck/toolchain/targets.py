"""The device that a module is compiled for."""

import mmap
import re
from pathlib import Path
from typing import Any

from hoistcheck.analysis.records import Target
from hoistcheck.toolchain.flags import TARGETS, Flags

_BACKEND = re.compile(r'#hal\.executable\.target<"([^"]+)"')
_LOCAL_BACKENDS = "iree-hal-local-target-device-backends"


def flag_names_target(flags: Flags) -> bool:
    """Does a flag say which device to compile for?"""
    return any(name in flags for name in TARGETS)


def module_names_target(path: Path, label: str) -> bool:
    """Does the module in an MLIR file say which device to compile for?"""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"hal.device") < 0:
            return False
    from hoistcheck.ir.mlir_io import opened

    with opened(path, label) as module:
        return "hal.device.targets" in module.attributes or bool(_devices(module))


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


def target_of(module: Any, flags: Flags) -> Target:
    """Returns the kind of device that a module is for. Lowering puts the flags' into it."""
    backends = {name for device in _devices(module) for name in _BACKEND.findall(device)}
    named = (name for flag in (_LOCAL_BACKENDS, *TARGETS) for name in flags.values(flag))
    backends = backends or set(named) - {"local"}
    if backends == {"llvm-cpu"}:
        return Target.CPU
    on_host = backends and backends <= {"llvm-cpu", "vmvx", "vmvx-inline"}
    return Target.VMVX if on_host else Target.GPU


def _devices(module: Any) -> list[str]:
    """The bindings have no class for a device attribute, so each is read as its printed form."""
    return [
        str(op.attributes["initial_value"])
        for op in module.regions[0].blocks[0].operations
        if op.operation.name == "util.global"
        and "initial_value" in op.attributes
        and str(op.attributes["type"]) == "!hal.device"
    ]
