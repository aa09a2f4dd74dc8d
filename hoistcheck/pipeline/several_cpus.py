"""A model that is opened for each CPU that `--cpu` names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from itertools import combinations
from pathlib import Path
from typing import Any

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.pipeline.workspace import Workspace, open_workspace
from hoistcheck.support import cpus
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain import targets
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import TARGET_CPU, Flags
from hoistcheck.toolchain.targets import Target, TargetKind


@dataclass(frozen=True)
class Cpu:
    """A CPU by the name that the user gave, and what the compiler resolved that to."""

    name: str
    target: Target
    flags: Flags

    @property
    def detectable(self) -> frozenset[str]:
        """The features by which the runtime can tell it from another."""
        return frozenset(cpus.detectable(self.target.architecture, self.target.features))


@dataclass(frozen=True)
class SeveralCpus(Workspace):
    """The workspace for the CPU that all the others include, with theirs beside it."""

    cpus: tuple[Cpu, ...] = ()
    """All of them, the best last."""
    others: tuple[Workspace, ...] = ()


@contextmanager
def open_for_cpus(
    model: str | os.PathLike[str],
    names: Sequence[str],
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    **options: Any,
) -> Iterator[Workspace]:
    """Like `open_workspace`, for some CPUs by name. A front end may import for each differently."""
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    with ExitStack() as stack:
        if not names:
            yield stack.enter_context(open_workspace(model, flags, onnx, **options))
            return
        compiler = Compiler.find(options.get("compiler"))
        given = Flags.parse(flags, compiler.takes_value)
        if given.value(TARGET_CPU, names[0]) not in names:
            raise InputError(f"--cpu and --{TARGET_CPU} name different CPUs. Remove one.")
        chosen = _in_order([_resolve(compiler, given, name) for name in names])
        first = stack.enter_context(open_workspace(model, chosen[0].flags.words, onnx, **options))
        # A pipe has been read into a file by now.
        again = model if Path(model).is_file() else first.source.original or model
        others = tuple(
            stack.enter_context(open_workspace(again, cpu.flags.words, onnx, **options))
            for cpu in chosen[1:]
        )
        own = {field.name: getattr(first, field.name) for field in fields(first)}
        own["rerun"] += tuple(f"--cpu={name}" for name in names if first.rerun)
        yield SeveralCpus(**own, cpus=tuple(chosen), others=others) if others else first


def _resolve(compiler: Compiler, given: Flags, name: str) -> Cpu:
    flags = given.plus(f"--{TARGET_CPU}={name}")
    flags = flags if targets.flag_names_target(flags) else flags.plus(*targets.host_flags(flags))
    words = [word for word in flags if "-target-" in word.partition("=")[0]]
    ended = compiler.attempt(
        [os.devnull, *words, "--compile-to=preprocessing"], capture_stdout=True
    )
    if ended.status:
        said = "\n".join(ended.stderr.decode(errors="replace").splitlines()[:2])
        raise InputError(
            f"iree-compile does not take --cpu {name}. A CPU of another architecture also needs "
            f"--iree-llvmcpu-target-triple.\n{said}"
        )
    target = targets.target_of([ended.text], flags)
    if target.kind is not TargetKind.CPU:
        raise InputError("--cpu is for the backend llvm-cpu, and the flags name another.")
    return Cpu(name, target, flags)


def _in_order(found: list[Cpu]) -> list[Cpu]:
    """Sorts by the number of features, and refuses CPUs that a module could not choose between."""
    found = sorted(found, key=lambda cpu: len(cpu.detectable))
    for one, other in combinations(found, 2):
        if one.detectable == other.detectable:
            raise InputError(
                f"IREE's runtime cannot tell {one.name} from {other.name}. Name only the older."
            )
    for cpu in found[1:]:
        if extra := found[0].detectable - cpu.detectable:
            raise InputError(
                f"{found[0].name} has {cpus.describe_features(extra)}, which {cpu.name} lacks. "
                "Add a --cpu whose features all the others have, such as x86-64-v3 or cortex-a53."
            )
    return found
