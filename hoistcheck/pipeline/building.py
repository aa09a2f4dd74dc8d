"""A whole compilation under a policy, over whatever range of phases the flags ask for."""

import logging
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic

from hoistcheck.analysis.records import Stored
from hoistcheck.pipeline.configuration import Configuration, configure, in_order
from hoistcheck.pipeline.dumps import drafted_dumps
from hoistcheck.pipeline.retrying import RewriteError, with_retries
from hoistcheck.pipeline.several_cpus import SeveralCpus
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import STDOUT, atomic_output
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.compiler import CompilerError
from hoistcheck.toolchain.flags import (
    ARCHIVE_OUTPUTS,
    DUMP_PHASES,
    PARTITIONING,
    PHASES,
    Flags,
    Stage,
    scoped_path,
)
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.verify.records import Verification

_log = logging.getLogger(__name__)
_FIRST_HOISTING = PHASES.index("global-optimization")
_LAST_HOISTING = PHASES.index("dispatch-creation")
_CHANGE_OUTPUTS = ("compile-from", "compile-to", "compile-mode", DUMP_PHASES, *ARCHIVE_OUTPUTS)
_SPLIT = b"// -----"


@dataclass(frozen=True)
class Build:
    """The result of a compilation."""

    output: Path
    flags: tuple[str, ...]
    """The flags for iree-compile, with those that hoistcheck added."""
    plan: Plan | None = None
    """None if the compiler ran unchanged and no plan was asked for."""
    stored: tuple[Stored, ...] | None = None
    """What the module keeps, from the compiler's IR."""
    ir: Path | None = None
    """That IR, at the end of dispatch creation. It lasts as long as the workspace."""
    verification: Verification | None = None
    """How the module compares with its source's own runtime, if that was asked for."""


def build(
    workspace: Workspace,
    policy: Policy,
    output: Path,
    *,
    observe: bool = False,
    verify: bool = False,
) -> Build:
    """Compiles. No output changes unless the whole compilation succeeds.

    With `observe`, there is a plan for `stock` too, and it covers stock's later hoisting runs.
    With `verify`, a module that disagrees with its source raises CheckError.
    """
    configuration, start = configure(workspace, policy), monotonic()
    if isinstance(workspace, SeveralCpus):
        from hoistcheck.pipeline.joint_build import require_joinable

        require_joinable(configuration.ours)
        if policy.is_stock and not observe:
            raise InputError(
                f"policy {policy.name} gives iree-compile's own module, which is for one CPU. "
                "Give one --cpu, or another policy."
            )
    with (
        _opened(workspace, output) as draft,
        _drafted_archives(workspace, configuration) as drafted,
    ):
        if drafted.ours.is_on("split-input-file") and not policy.is_stock:
            result = _build_pieces(workspace, policy, drafted, draft)
        else:
            result = _build(workspace, policy, drafted, draft, observe)
        if verify:
            from hoistcheck.pipeline import verifying

            built = verifying.Built(
                workspace, policy, result.plan, drafted.ours, draft, monotonic() - start
            )
            result = replace(result, verification=verifying.verify(built, build))
    undrafted = (w for w in configuration.stock if name_of(w) in (*ARCHIVE_OUTPUTS, DUMP_PHASES))
    return replace(result, output=output, flags=Flags(result.flags).plus(*undrafted).words)


def _build(
    workspace: Workspace, policy: Policy, configuration: Configuration, output: Path, observe: bool
) -> Build:
    source, flags = workspace.source, configuration.ours
    mode = flags.value("compile-mode", "std")
    if isinstance(workspace, SeveralCpus) and not policy.is_stock:
        workspace.compiler.warn_if_untested()
        joint = partial(_attempt_jointly, workspace, policy, configuration, output, observe)
        return with_retries(joint, policy, partial(workspace.compiles, configuration.stock))
    if policy.is_stock or mode in ("vm", "hal-executable"):
        return _build_unchanged(workspace, policy, configuration, output, observe)
    start, end = flags.phase("compile-from", "start"), flags.phase("compile-to", "end")
    end = min(end, _FIRST_HOISTING) if mode == "precompile" else end
    if end < _FIRST_HOISTING:
        _log.warning("hoisting comes after this output, so resume it with hoistcheck-compile.")
        return _build_unchanged(workspace, policy, configuration, output, False)

    workspace.compiler.warn_if_untested()
    with drafted_dumps(workspace, configuration) as drafted:
        if start < _FIRST_HOISTING:
            _log.info("analysing %s", source.label)
            workspace.converted(drafted.ours)
            attempt = partial(_attempt, workspace, policy, drafted, end, output, observe)
            as_stock = partial(_build_unchanged, workspace, policy, drafted, output, observe)
            is_risky = _is_imported_for_gpu(workspace, drafted.ours)
            compiles = partial(workspace.compiles, drafted.stock)
            return with_retries(attempt, policy, compiles, None if is_risky else as_stock)
        return _resume(workspace, policy, drafted.ours, start, end, output)


def _attempt(
    workspace: Workspace,
    policy: Policy,
    configuration: Configuration,
    end: int,
    output: Path,
    observe: bool,
    barred: dict[tuple[str, str], str],
) -> Build:
    from hoistcheck.pipeline import enforcing

    flags = configuration.ours
    enforced = enforcing.enforce(workspace, policy, configuration, barred, observe=observe)
    ir, done = enforced.audited, _LAST_HOISTING
    if end == _FIRST_HOISTING:
        _log.warning("this output holds barriers. Resume it with hoistcheck-compile.")
        phases = "preprocessing", "global-optimization"
        ir, done = workspace.stage(Stage.HOIST, enforced.rewritten, flags, *phases), end
    workspace.discard(enforced.rewritten)
    reported = in_order(flags) if enforced.ordered else flags
    prints_ir = end < PHASES.index("end") or DUMP_PHASES in flags
    is_partial = enforced.ordered and enforced.unordered and not prints_ir
    ordered = enforced.ordered if is_partial and PARTITIONING not in flags else set()
    rest = _Rest(workspace, flags if ordered else reported, done, end, output, ordered)
    _log.info("compiling %s under %s", workspace.source.label, policy.name)
    try:
        rest.finish(ir, enforced.plan, enforced.stored)
    except CompilerError as error:
        raise RewriteError(enforced.plan, error) from None
    return Build(output, reported.words, enforced.plan, enforced.stored, enforced.audited)


def _attempt_jointly(
    workspace: SeveralCpus,
    policy: Policy,
    configuration: Configuration,
    output: Path,
    observe: bool,
    barred: dict[tuple[str, str], str],
) -> Build:
    from hoistcheck.pipeline.joint_build import build_jointly

    shown, flags = build_jointly(workspace, policy, configuration, output, barred, observe=observe)
    return Build(output, flags.words, shown.plan, shown.stored, shown.audited)


def _resume(
    workspace: Workspace, policy: Policy, flags: Flags, start: int, end: int, output: Path
) -> Build:
    """Goes on from a stage in which a plan has been carried out."""
    from hoistcheck.pipeline import enforcing

    ir, done = workspace.source.path, start
    if (ordered := enforcing.read_mark(workspace)) is None:
        raise InputError(
            f"policy {policy.name} cannot be enforced on {workspace.source.label}: after "
            f"--compile-from={PHASES[start]}, IREE has already hoisted. Start from preprocessing "
            "or earlier, write that stage with hoistcheck, or pass --policy=stock."
        )
    if start == _FIRST_HOISTING < end:
        ir, done = enforcing.resume(workspace, flags), _LAST_HOISTING
    _log.info("compiling %s under %s", workspace.source.label, policy.name)
    flags = in_order(flags) if ordered else flags
    _Rest(workspace, flags, done, end, output).finish(ir)
    return Build(output, flags.words)


@dataclass(frozen=True)
class _Rest:
    """The phases after the one that is `done`."""

    workspace: Workspace
    flags: Flags
    done: int
    end: int
    output: Path
    ordered: Collection[str] = ()
    """The functions to keep in program order, where the flags do not order all."""

    def finish(self, ir: Path, plan: Plan | None = None, stored: Sequence[Stored] = ()) -> None:
        workspace = self.workspace
        kind = plan.analysis.target if plan else TargetKind.GPU
        if self.done == _LAST_HOISTING and kind is TargetKind.GPU and workspace.has_gpu(ir):
            from hoistcheck.pipeline.gpu_finish import finish_for_gpu

            finish_for_gpu(workspace, ir, partial(self._run, blames=False), plan, stored)
        else:
            self._run(ir)

    def _run(self, ir: Path, *, blames: bool = True) -> None:
        from hoistcheck.pipeline.cpu_check import with_cpu_check
        from hoistcheck.pipeline.enforcing import partly_in_order

        workspace, flags = self.workspace, self.flags.for_stage(Stage.FINISH)
        ir = with_cpu_check(workspace, ir, flags) if self.done == _LAST_HOISTING else ir
        ir = partly_in_order(workspace, ir, self.ordered) if self.ordered else ir
        if self.done == self.end and ir != workspace.source.path:
            workspace.reprint(ir, flags, self.output)
        else:
            phases = f"--compile-from={PHASES[self.done]}", f"--compile-to={PHASES[self.end]}"
            workspace.run(ir, [*flags, *phases], self.output, blames=blames)


def _build_unchanged(
    workspace: Workspace,
    policy: Policy,
    configuration: Configuration,
    output: Path,
    observe: bool,
    barred: dict[tuple[str, str], str] | None = None,
) -> Build:
    flags = configuration.stock
    _log.info("compiling %s under %s", workspace.source.label, policy.name)
    is_plain = not any(name in flags for name in _CHANGE_OUTPUTS)
    if is_plain and _is_imported_for_gpu(workspace, flags):
        rest = _Rest(workspace, flags, _LAST_HOISTING, PHASES.index("end"), output)
        rest.finish(workspace.observed(flags))
    else:
        workspace.run(workspace.source.path, flags.words, output)
    if not observe and barred is None:
        return Build(output, flags.words)

    from hoistcheck.pipeline.planning import make_plan

    stock = workspace.observed(flags)
    plan = make_plan(workspace, policy, configuration, stock=stock, barred=barred)
    return Build(output, flags.words, plan, plan.analysis.stock, stock)


def _is_imported_for_gpu(workspace: Workspace, flags: Flags) -> bool:
    """Without our kernels, IREE fails on much of what our front ends write, or gets it wrong."""
    return workspace.source.imported and workspace.target(flags).kind is TargetKind.GPU


def _build_pieces(
    workspace: Workspace, policy: Policy, configuration: Configuration, output: Path
) -> Build:
    """Compiles each piece of a split input on its own. Blank lines keep the line numbers."""
    if policy.overrides:
        raise InputError(
            f"policy {policy.name} has overrides, which must each match in one model. "
            "Compile the pieces one by one, without --split-input-file."
        )
    lines = 0
    with output.open("wb") as joined:
        for number, text in enumerate(workspace.source.path.read_bytes().split(_SPLIT)):
            folder = workspace.folder / f"piece-{number}"
            folder.mkdir()
            source = replace(workspace.source, path=folder / workspace.source.path.name)
            # The newline stands in for a piece with nothing in it, which is an empty module.
            source.path.write_bytes(b"\n" * lines + text + b"\n")
            lines += text.count(b"\n")
            piece = replace(workspace, source=source, folder=folder)
            _build(piece, policy, configuration, folder / "output", False)
            joined.write((folder / "output").read_bytes())
    return Build(output, configuration.ours.words)


@contextmanager
def _opened(workspace: Workspace, output: Path) -> Iterator[Path]:
    if output != STDOUT:
        with atomic_output(output) as draft:
            yield draft
        return
    draft = workspace.folder / "stdout"
    yield draft
    with draft.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)


@contextmanager
def _drafted_archives(
    workspace: Workspace, configuration: Configuration
) -> Iterator[Configuration]:
    """The compiler writes parameter archives long before it is done, so they go to drafts first."""
    folder = workspace.path_for("archives", configuration).with_suffix("")
    moves, words = {}, []
    for name in ARCHIVE_OUTPUTS:
        if value := configuration.stock.value(name):
            scope, path = scoped_path(value)
            draft = folder / name / path.name
            draft.parent.mkdir(parents=True, exist_ok=True)
            moves[draft] = path
            words.append(f"--{name}={scope}={draft}" if scope else f"--{name}={draft}")
    yield Configuration(configuration.stock.plus(*words), configuration.ours.plus(*words))
    with ExitStack() as outputs:
        for draft in filter(Path.exists, moves):
            shutil.move(draft, outputs.enter_context(atomic_output(moves[draft])))
