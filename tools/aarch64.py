"""Runs a module that was compiled for 64-bit Arm on another CPU, under qemu-user.

    python tools/aarch64.py --module=model.vmfb --input=@x.npy      takes iree-run-module's flags

It needs Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross. The first run fetches
the aarch64 wheel of the installed IREE runtime with pip. Emulation checks numbers, not speed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_RUNNER = "iree/_runtime_libs/iree-run-module"


def target_flags(cpu: str = "cortex-a53") -> list[str]:
    """Returns iree-compile's flags for a CPU. cortex-a55 and later have the dot product."""
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-triple=aarch64-unknown-linux-gnu",
        f"--iree-llvmcpu-target-cpu={cpu}",
    ]


def has_emulator() -> bool:
    return bool(shutil.which("qemu-aarch64")) and _LIBRARIES.is_dir()


def runner_path() -> Path:
    """Returns where the aarch64 iree-run-module is kept, once it has been fetched."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "hoistcheck-bench" / f"iree-run-module-{version('iree-base-runtime')}-aarch64"


def run(
    module: Path,
    inputs: Sequence[NDArray[Any]],
    outputs: int = 1,
    *,
    function: str = "main",
    cpu: str = "max",
) -> list[NDArray[Any]]:
    """Returns the outputs of one call. qemu faults on an instruction that `cpu` lacks."""
    with tempfile.TemporaryDirectory() as folder:
        given = [Path(folder, f"input{number}.npy") for number in range(len(inputs))]
        results = [Path(folder, f"output{number}.npy") for number in range(outputs)]
        for path, array in zip(given, inputs, strict=True):
            np.save(path, np.asarray(array, order="C"))
        words = [f"--module={module}", f"--function={function}"]
        words += [f"--input=@{path}" for path in given]
        words += [f"--output=@{path}" for path in results]
        subprocess.run([*command(cpu), *words], check=True, stdout=subprocess.DEVNULL)
        return [np.load(path) for path in results]


def command(cpu: str) -> list[str]:
    """Returns the start of a command line that runs iree-run-module on an emulated CPU."""
    if not has_emulator():
        sys.exit("Run `apt-get install qemu-user libc6-arm64-cross libstdc++6-arm64-cross`.")
    if not runner_path().exists():
        _fetch(runner_path())
    emulator = ["qemu-aarch64", "-cpu", cpu, "-L", str(_LIBRARIES)]
    return [*emulator, str(runner_path()), "--device=local-sync"]


def _fetch(runner: Path) -> None:
    runner.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runner.parent) as folder:
        wanted = f"iree-base-runtime=={version('iree-base-runtime')}"
        words = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64", wanted]
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        subprocess.run([*download, *words], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            draft = Path(wheel.extract(_RUNNER, folder))
        draft.chmod(0o755)
        draft.replace(runner)


if __name__ == "__main__":
    sys.exit(subprocess.run([*command("max"), *sys.argv[1:]]).returncode)
