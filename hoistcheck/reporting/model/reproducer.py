"""A small module on which plain iree-compile grows a weight as it does in the user's model.

An excerpt of the model counts as a reproducer only once it has been compiled and measured.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.analysis.records import Candidate, Placement, meaning
from hoistcheck.pipeline.configuration import configure
from hoistcheck.pipeline.workspace import Workspace, open_workspace
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Policy
from hoistcheck.profiling.excerpts import write_excerpt
from hoistcheck.reporting.model.build_report import make_report
from hoistcheck.reporting.model.grouping import elements
from hoistcheck.reporting.model.records import BuildReport, Chain, Report
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import CheckError, HoistcheckError, InputError
from hoistcheck.support.files import temporary_folder
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.flags import ARCHIVE_IMPORT, ARCHIVE_OUTPUTS, Flags

_log = logging.getLogger(__name__)
_OF_THE_MODEL = (ARCHIVE_IMPORT, *ARCHIVE_OUTPUTS, "iree-input-type", "iree-hal-dump-")
"""Flags that start like these are about the model's own files."""


@dataclass(frozen=True)
class Reproducer:
    """A module's text, and what stock IREE was seen to do with it."""

    text: str
    weight: str
    """The name in the user's model."""
    version: str
    build: BuildReport
    chain: Chain
    """The value that IREE keeps."""
    placement: Placement
    keeps_source: bool


def make_reproducer(
    workspace: Workspace, policy: Policy, candidates: Sequence[Candidate]
) -> Reproducer:
    """Returns a reproducer for the one of these candidates to which stock IREE adds the most."""
    candidate = max(candidates, key=lambda each: each.stock.net_bytes)
    if candidate.stock.net_bytes <= 0 or not candidate.roots:
        inline = candidate.stock.placement is Placement.INLINE
        cause = f"stays inline, as {meaning(candidate.stock.reason)}" if inline else "does not grow"
        raise InputError(
            f"there is nothing to reproduce: under stock IREE, {candidate.name} {cause}. "
            "`hoistcheck analyze` lists the weights that grow."
        )
    configuration = configure(workspace, policy)
    flags = [
        word
        for word in configuration.stock
        if name_of(word).startswith("iree-") and not name_of(word).startswith(_OF_THE_MODEL)
    ]
    for text in _excerpts(workspace, configuration.ours, candidate):
        _log.info("trying an excerpt around %s with plain iree-compile", candidate.name)
        try:
            report = _report_on(text, flags, workspace.compiler.path)
        except HoistcheckError as error:
            _log.info("that failed: %s", str(error).partition("\n")[0])
            continue
        if chain := _same_fault(report, candidate):
            stock = candidate.stock
            return Reproducer(
                text=text,
                weight=candidate.name,
                version=report.versions["iree-compile"],
                build=report.builds[0],
                chain=chain,
                placement=stock.placement,
                keeps_source=_keeps_source(candidate, stock.net_bytes),
            )
    raise CheckError(
        f"{candidate.name} grows in {workspace.source.label}, but not in the same way in an "
        "excerpt with its own ops alone, so no reproducer was written. Its chain in "
        "`hoistcheck explain` is a start for one by hand."
    )


def _excerpts(workspace: Workspace, flags: Flags, candidate: Candidate) -> Iterator[str]:
    """Yields different excerpts: small before large, and nearest to the source first."""
    tried = set()
    for shrink in (True, False):
        for stage in (workspace.converted(flags), workspace.lowered(flags)):
            text = write_excerpt(stage, candidate.roots[0].key, shrink=shrink)
            if text and text not in tried:
                tried.add(text)
                yield text


def _report_on(text: str, flags: Sequence[str], compiler: Path) -> Report:
    with temporary_folder() as folder:
        path = folder / "reproducer.mlir"
        path.write_text(text, encoding="utf-8")
        with open_workspace(path, flags, compiler=compiler) as workspace:
            options = RunOptions(rounds=1, sample_seconds=0)
            return make_report(workspace, [load_policy("stock")], options)


def _same_fault(report: Report, candidate: Candidate) -> Chain | None:
    """Returns a value that the build keeps in the same type and place, and for the same reason."""
    build, stock = report.builds[0], candidate.stock
    rows = [row for row in build.rows if row.growth_bytes > 0]
    if not rows or (build.growth_bytes or 0) <= 0:
        return None
    if stock.placement is Placement.LOAD and not build.load_bytes:
        return None
    chains = {chain.id: chain for chain in report.candidates}
    for choice in sorted(build.decisions, key=lambda each: -each.net_bytes):
        chain = chains[choice.id]
        if (
            choice.net_bytes > 0
            and (choice.placement, choice.reason) == (stock.placement, stock.reason)
            and elements(chain.source_type) == elements(candidate.source_type)
            and elements(chain.result_type) == elements(candidate.result_type)
            and _keeps_source(chain, choice.net_bytes) == _keeps_source(candidate, stock.net_bytes)
        ):
            return chain
    return None


def _keeps_source(value: Candidate | Chain, net_bytes: int) -> bool:
    """Storing a value may free its scales, though the weight itself stays."""
    return value.result_bytes - net_bytes < value.source_bytes / 2
