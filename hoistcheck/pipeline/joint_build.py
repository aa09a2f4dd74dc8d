"""One module for several CPUs, which stores the weights that their builds share once.

Each CPU gets its own plan, up to the end of dispatch creation. The results are merged, and go on as
one module for the first CPU until each executable can be given its own target.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hoistcheck.analysis.records import Storage, Stored
from hoistcheck.calling.drivers import present_features
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.methods.matching import Barred
from hoistcheck.pipeline import archives, cpu_check
from hoistcheck.pipeline.configuration import Configuration, configure, in_order
from hoistcheck.pipeline.enforcing import Enforced, enforce
from hoistcheck.pipeline.merging import merge
from hoistcheck.pipeline.retargeting import retarget
from hoistcheck.pipeline.retrying import RewriteError
from hoistcheck.pipeline.several_cpus import Cpu, SeveralCpus
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import utf8_name
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.compiler import CompilerError
from hoistcheck.toolchain.flags import (
    ARCHIVE_EXPORTS,
    ARCHIVE_OUTPUTS,
    DUMP_PHASES,
    Flags,
    Stage,
    scoped_path,
)

_log = logging.getLogger(__name__)
_EXECUTABLE_TARGET = re.compile(r"\[(#hal\.executable\.target<.*>)\]")
_NOTABLE_SHARE = 0.01
_UNLINKED = "--iree-hal-link-executables=false"
"""Linked, the CPUs' executables would become variants of one, of which IREE takes the first."""
_SHARED_TILES = {"avx512f": "12x2", "avx2": "2x4"}
"""By a CPU's widest vectors, the tile that reads panels of 32 columns. Each alone would choose its
own width, and the two could then share no weight."""
_FOR_ONE_CPU = (
    *("compile-from", "compile-mode", "compile-to", "split-input-file", DUMP_PHASES),
    *(name for name in ARCHIVE_OUTPUTS if name not in ARCHIVE_EXPORTS),
    "iree-llvmcpu-static-library-output-path",
)


def require_joinable(flags: Flags) -> None:
    """Refuses the flags that make sense for one CPU only."""
    if name := next((name for name in _FOR_ONE_CPU if name in flags), None):
        raise InputError(f"--{name} is for one CPU. Remove it, or give one --cpu.")
    if flags.data_tiling or not cpu_check.has_devices(flags):
        feature = "data tiling" if flags.data_tiling else "this execution model"
        raise InputError(f"{feature} is for one CPU. Remove its flag, or give one --cpu.")


def build_jointly(
    workspace: SeveralCpus,
    policy: Policy,
    configuration: Configuration,
    output: Path,
    barred: Barred,
    *,
    observe: bool,
) -> tuple[Enforced, Flags]:
    """Writes the module. Returns the build that this machine would run, and the flags."""
    flags, shown = configuration.ours, _chosen_here(workspace)
    builds = []
    for number, each in enumerate((workspace, *workspace.others)):
        _log.info("planning for %s", workspace.cpus[number].name)
        own = _with_own_archive(each, configure(each, policy)) if number else configuration
        tiled = _with_shared_tile(policy, workspace.cpus[number], workspace.cpus)
        builds.append(enforce(each, tiled, own, barred, observe=observe and number == shown))
        each.discard(builds[-1].rewritten)
        if number and flags.export:
            archives.add_to(scoped_path(flags.export)[1], scoped_path(own.ours.export)[1])
    flags = in_order(flags) if any(each.ordered for each in builds) else flags
    _log.info("compiling %s under %s", workspace.source.label, policy.name)
    try:
        _finish(workspace, builds, flags.for_stage(Stage.FINISH).plus(_UNLINKED), output)
    except CompilerError as error:
        raise RewriteError(builds[-1].plan, error) from None
    return replace(builds[shown], stored=_all_stored(builds, shown)), flags


def _with_shared_tile(policy: Policy, cpu: Cpu, cpus: Sequence[Cpu]) -> Policy:
    def tile_of(each: Cpu) -> str | None:
        return next((tile for name, tile in _SHARED_TILES.items() if name in each.detectable), None)

    differ = len(set(map(tile_of, cpus)) - {None}) > 1
    return replace(policy, tile=tile_of(cpu)) if differ and not policy.tile else policy


def _all_stored(builds: Sequence[Enforced], shown: int) -> tuple[Stored, ...]:
    """Returns what one build keeps, and then each tensor that only another does."""
    own = builds[shown].stored
    known = {each.key for each in own}
    more = {e.key: e for build in builds for e in build.stored if e.key not in known}
    more = {key: each for key, each in more.items() if each.storage is not Storage.LOAD}
    extra = sum(each.bytes for each in more.values())
    if extra > _NOTABLE_SHARE * sum(each.bytes for each in own):
        _log.warning(
            "%s of weights are stored again, as these CPUs' kernels read different layouts.",
            format_size(extra),
        )
    return (*own, *more.values())


def _finish(workspace: SeveralCpus, builds: Sequence[Enforced], flags: Flags, output: Path) -> None:
    merged, sources, retargeted = (
        workspace.path_for(name, builds[0].audited.name)
        for name in ("merged", "sources", "retargeted")
    )
    with mlir_io.opened(builds[0].audited) as module:
        others = [_parsed(each.audited) for each in builds[1:]]
        devices = [mlir_io.printed_devices(each) for each in (module, *others)]
        found = [_EXECUTABLE_TARGET.findall("\n".join(each)) for each in devices]
        if any(len(each) != 1 for each in found) or len({each[0] for each in found}) < len(found):
            raise InputError(
                f"{workspace.source.label} names its own target, or has several devices. "
                "Give one --cpu or none."
            )
        merge(module, others)
        cpu_check.add_cpu_check(module, [cpu.target for cpu in workspace.cpus])
        mlir_io.save(module, merged)
    del module, others
    mlir_io.release_memory()
    phases = "--compile-from=dispatch-creation", "--compile-to=executable-sources"
    workspace.run(
        merged, [*flags.without("output-format").plus(*phases, "--emit-mlir-bytecode")], sources
    )
    workspace.discard(merged)
    with mlir_io.opened(sources) as module:
        retarget(module, [each[0] for each in found])
        mlir_io.save(module, retargeted)
    del module
    mlir_io.release_memory()
    workspace.discard(sources)
    workspace.run(retargeted, [*flags, "--compile-from=executable-sources"], output)


def _parsed(path: Path) -> mlir.Operation:
    """Reads a module into the context that is open."""
    with utf8_name(path) as name:
        return mlir.Module.parseFile(name).operation


def _chosen_here(workspace: SeveralCpus) -> int:
    """Returns the position of the CPU that this machine would choose, or else of the first."""
    present = present_features()
    fitting = (number for number, cpu in enumerate(workspace.cpus) if cpu.detectable <= present)
    return max(fitting, default=0)


def _with_own_archive(workspace: Workspace, configuration: Configuration) -> Configuration:
    flags = configuration.ours
    if not flags.export:
        return configuration
    scope, path = scoped_path(flags.export)[0], workspace.folder / "parameters.irpa"
    word = f"--{ARCHIVE_EXPORTS[0]}={scope}={path}" if scope else f"--{ARCHIVE_EXPORTS[0]}={path}"
    return replace(configuration, ours=flags.without(*ARCHIVE_EXPORTS).plus(word))
