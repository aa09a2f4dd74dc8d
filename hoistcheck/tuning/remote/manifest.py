"""The file that says what an export holds."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from hoistcheck.support.errors import InputError
from hoistcheck.support.files import check_version, read_text
from hoistcheck.tuning.records import Tuning
from hoistcheck.tuning.search.variants import Probe
from hoistcheck.version import tool_versions

SCHEMA = 1
_NAME = "trials.json"


@dataclass(frozen=True)
class Module:
    """One trial's files."""

    stem: str
    fingerprint: str
    embedded_bytes: int
    """These are mapped, so the device's allocator does not count them. Parameters are read in."""


@dataclass(frozen=True)
class LayerModule:
    """A module of layers. Its probes point into the layers of the manifest's `tuning`."""

    stem: str
    probes: tuple[Probe, ...]


@dataclass(frozen=True, kw_only=True)
class ExportedCall:
    """One workload."""

    input_bytes: int
    outputs: tuple[str | None, ...]
    """The element type of each output that is saved raw. The others are saved as .npy."""


@dataclass(frozen=True, kw_only=True)
class Manifest(ExportedCall):
    """What it takes to read the results. It describes the first workload itself."""

    stamp: str
    """Tells this export's results from another's."""
    tuning: Tuning
    modules: tuple[Module, ...]
    rounds: int
    counts_memory: bool
    layer_modules: tuple[LayerModule, ...] = ()
    further_calls: tuple[ExportedCall, ...] = ()

    def runs(self, module: Module) -> dict[str, ExportedCall]:
        """Returns each workload, by the stem of a module's results for it."""
        further = {f"{module.stem}-{n}": call for n, call in enumerate(self.further_calls, 2)}
        return {module.stem: self} | further

    def write(self, folder: Path) -> None:
        document = {"schema": SCHEMA, "versions": tool_versions()} | asdict(self)
        (folder / _NAME).write_text(json.dumps(document, indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / _NAME
        text = read_text(path, "export's manifest")
        try:
            document = json.loads(text)
            check_version(path, document["schema"], SCHEMA)
            return TypeAdapter(cls).validate_python(document)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Make it again with `tune --export`.") from None


def output_name(stem: str, index: int, element: str | None) -> str:
    return f"{stem}.output{index}.{'bin' if element else 'npy'}"
