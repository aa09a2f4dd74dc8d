"""The winner as a commented policy file."""

import os
import textwrap
from contextlib import suppress
from pathlib import Path

import tomlkit

from hoistcheck.policy.model import BUILT_IN
from hoistcheck.support.files import write_text
from hoistcheck.support.terminal import quote
from hoistcheck.support.text import printable
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.records import Tuning
from hoistcheck.tuning.views import wording
from hoistcheck.version import tool_versions

_WIDTH = 98
_IDS_A_LINE = 4


def compile_command(tuning: Tuning, policy: Path) -> list[str]:
    """Returns the command that builds the winner again."""
    model = [tuning.model, *tuning.arguments]
    return ["hoistcheck", "compile", *model, f"--policy={policy}", "-o", "model.vmfb"]


def write_policy(tuning: Tuning, path: Path) -> None:
    """Writes the policy of a result that has a winner. It holds the user's flags too."""
    assert tuning.winner
    recipe, document = tuning.winner.recipe, tomlkit.document()
    versions = ", ".join(f"{name} {version}" for name, version in tool_versions().items())
    heading = [
        f"Tuned for {tuning.model} in {len(tuning.trials)} trials. {wording.limits(tuning.limits)}",
        wording.verdict(tuning),
        wording.error(tuning),
        wording.method(tuning),
        *wording.comparisons(tuning),
        f"Made with {versions}.",
    ]
    for text in heading:
        for line in textwrap.wrap(printable(text), _WIDTH, break_on_hyphens=False):
            document.add(tomlkit.comment(line))
    command = " ".join(map(quote, compile_command(tuning, path)))
    document.add(tomlkit.comment(f"To build it: {command}"))
    table = dict(recipe.table)
    overrides = table.pop("override", [])
    table.pop("flags", None)
    if Path(table["extends"]).is_absolute():
        # The two files can then move together. Another drive has no relative path.
        with suppress(ValueError):
            relative = os.path.relpath(Path(table["extends"]).resolve(), path.parent.resolve())
            table["extends"] = f"./{relative}" if relative in BUILT_IN else relative
    document.update(table)
    if flags := Flags(tuning.flags).merge(recipe.flags)[0].words:
        document.add(tomlkit.nl())
        document.add(tomlkit.comment("For iree-compile. The figures hold only with these."))
        document["flags"] = tomlkit.item(list(flags)).multiline(True)
    text = tomlkit.dumps(document)
    for override, note in zip(overrides, recipe.notes, strict=True):
        ids = tomlkit.array()
        for start in range(0, len(override["id"]), _IDS_A_LINE):
            ids.add_line(*override["id"][start : start + _IDS_A_LINE])
        ids.add_line(indent="")
        short = len(override["id"]) <= _IDS_A_LINE
        body = tomlkit.dumps(override if short else override | {"id": ids})
        text += f"\n# {printable(note)}\n[[override]]\n{body}"
    write_text(path, text)
