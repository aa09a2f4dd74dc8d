"""The builds that a search tries beside its plans: built-in policies and plain sets of flags."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoistcheck.analysis.records import Analysis, Consumer
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import BUILT_IN
from hoistcheck.policy.schema import VERSION
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.flags import EARLY_DATA_TILING, LATE_DATA_TILING, THRESHOLD, Flags
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.tuning.records import Recipe

FLAGS = {
    "zero": (f"--{THRESHOLD}=0",),
    "fuse": ("--iree-dispatch-creation-block-matmul-producer-fusion=false",),
    "tiling": (f"--{LATE_DATA_TILING[0]}", f"--{EARLY_DATA_TILING}"),
    "im2col": ("--iree-global-opt-use-im2col-for-convs",),
}

# The likeliest winners come first. A switch with `?` is left out where it does not apply.
_OPENING = (
    "compact tiling im2col?",
    "stock zero fuse",
    "unpacked",
    "unpacked tiling im2col?",
    "small-file",
    "size-only",
    "stock zero",
    "compact tiling",
    "compact im2col",
)


@dataclass(frozen=True)
class Survey:
    """What lowering under some flags shows of a model."""

    analysis: Analysis
    convolves: bool = False
    """Whether it has a named convolution, whether or not a candidate feeds it."""


def recipe_for(policy: str | os.PathLike[str]) -> Recipe:
    """Returns a built-in policy or a policy file as it is."""
    loaded = load_policy(policy)
    is_file = not isinstance(policy, str) or loaded.name not in BUILT_IN
    extends = str(Path(policy).absolute()) if is_file else loaded.name
    flags = {"flags": list(loaded.flags)} if loaded.flags else {}
    name = f"./{loaded.name}" if is_file and loaded.name in BUILT_IN else loaded.name
    return Recipe(name, {"version": VERSION, "extends": extends} | flags)


def contenders(survey: Survey, given: Flags, known: Collection[str]) -> list[Recipe]:
    """Returns those that suit the model, keep the flags `given`, and use only `known` flags."""
    uses = (use for candidate in survey.analysis.candidates for use in candidate.uses)
    convolves = survey.convolves or any(use.consumer is Consumer.CONV for use in uses)

    def applies(switch: str) -> bool:
        words = FLAGS[switch]
        return (
            all(name_of(word) in known for word in words)
            and not given.merge(words)[1]
            and (switch == "zero" or survey.analysis.target is TargetKind.CPU)
            and (switch != "im2col" or convolves)
        )

    recipes = filter(None, (_recipe(line, applies) for line in _OPENING))
    return list({recipe.name: recipe for recipe in recipes}.values())


def _recipe(line: str, applies: Callable[[str], bool]) -> Recipe | None:
    policy, *wanted = line.split()
    if not all(applies(switch) for switch in wanted if not switch.endswith("?")):
        return None
    switches = [switch.rstrip("?") for switch in wanted if applies(switch.rstrip("?"))]
    table: dict[str, Any] = {"version": VERSION, "extends": policy}
    if switches:
        table["flags"] = [word for switch in switches for word in FLAGS[switch]]
    return Recipe("+".join([policy, *switches]), table)
