"""The flags of one build: the user's, then the policy's, then the few that hoistcheck adds."""

import logging
from dataclasses import dataclass

from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.toolchain.flags import EARLY_DATA_TILING, LATE_DATA_TILING, PARTITIONING, Flags
from hoistcheck.toolchain.side_files import DUMP_FOLDERS, claim_files
from hoistcheck.toolchain.targets import TargetKind, flag_names_target, resolve_target

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configuration:
    """How one policy has the compiler run."""

    stock: Flags
    """What was asked for. Stock IREE is judged under these."""
    ours: Flags
    """The same, with packing done where the analysis can see it and const-eval can fold it."""

    def without_dumps(self) -> "Configuration":
        """Returns the flags for one of many trials, whose dumps would replace each other."""
        for name in DUMP_FOLDERS:
            if name in self.stock:
                _log.warning("trials write no dumps. Give --%s to `hoistcheck compile`.", name)
        return Configuration(self.stock.without(*DUMP_FOLDERS), self.ours.without(*DUMP_FOLDERS))


def configure(workspace: Workspace, policy: Policy) -> Configuration:
    """Combines the flags, and claims their files. What is not done as it was asked is logged."""
    flags, lost = workspace.flags.merge(policy.flags)
    for flag in lost:
        _log.warning("policy %s has %s, but your own setting takes precedence.", policy.name, flag)
    flags = workspace.with_target(flags)
    claim_files(flags)
    late = next((name for name in LATE_DATA_TILING if flags.is_on(name)), None)
    if (
        not late
        or EARLY_DATA_TILING in flags
        or EARLY_DATA_TILING not in workspace.compiler.options()
    ):
        return Configuration(flags, flags)
    if (
        flag_names_target(flags)
        and resolve_target(workspace.compiler, flags).kind is TargetKind.GPU
    ):
        if not policy.is_stock:
            _log.warning(
                "on a GPU, --%s either does nothing or copies weights at load, so it is turned "
                "off. To keep it, pass --%s=false.",
                *(late, EARLY_DATA_TILING),
            )
        off = (f"--{name}=false" for name in LATE_DATA_TILING if flags.is_on(name))
        return Configuration(flags, flags if policy.is_stock else flags.plus(*off))
    if not policy.is_stock:
        _log.warning(
            "--%s packs weights at load, so --%s is added to store them packed. "
            "Pass it yourself, or set it to false, to choose.",
            *(late, EARLY_DATA_TILING),
        )
    return Configuration(flags, flags.plus(f"--{EARLY_DATA_TILING}"))


def in_order(flags: Flags) -> Flags:
    """Returns flags under which dispatches run in program order, unless the user says no."""
    if flags.value(PARTITIONING, "debug") == "debug":
        return flags.plus(f"--{PARTITIONING}=debug")
    _log.warning(
        "with your --%s, weights that are widened just in time may not share their scratch.",
        PARTITIONING,
    )
    return flags
