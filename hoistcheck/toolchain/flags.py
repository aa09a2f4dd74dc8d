"""iree-compile's flags. The few that hoistcheck must know are here; the rest pass through."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.command_line import expand_response_files, is_flag, join_values, name_of

PHASES = (
    "start",
    "input",
    "abi",
    "preprocessing",
    "global-optimization",
    "dispatch-creation",
    "flow",
    "stream",
    "executable-sources",
    "executable-configurations",
    "executable-targets",
    "hal",
    "vm",
    "end",
)

HOISTING = "iree-opt-const-expr-hoisting"
CONST_EVAL = "iree-opt-const-eval"
THRESHOLD = "iree-opt-const-expr-max-size-increase-threshold"
EARLY_DATA_TILING = "iree-opt-experimental-early-data-tiling"
LATE_DATA_TILING = ("iree-opt-data-tiling", "iree-dispatch-creation-data-tiling")
PARTITIONING = "iree-stream-partitioning-favor"
TARGETS = ("iree-hal-target-device", "iree-hal-target-backends")
TARGET_CPU = "iree-llvmcpu-target-cpu"
ARCHIVE_IMPORT = "iree-parameter-import"
ARCHIVE_EXPORTS = ("iree-parameter-export", "iree-opt-export-parameters")
ARCHIVE_OUTPUTS = (*ARCHIVE_EXPORTS, "iree-parameter-splat", "iree-opt-splat-parameters")
SUB_BYTE_STORAGE = "iree-global-opt-enable-sub-byte-quantized-storage"
DUMP_PHASES = "dump-compilation-phases-to"
EXPORT_MINIMUM = "iree-parameter-export-minimum-size"
HOST_BACKENDS = "iree-hal-local-host-device-backends"

_VMVX_FOLDABLE = frozenset({"i1", "i8", "i16", "i32", "i64", "index", "f32", "f64"})
FOLDABLE = _VMVX_FOLDABLE | {"f16", "bf16"}
"""The element types that const-eval can pass into and out of the code that it runs."""


class Stage(Flag):
    """The runs of iree-compile that make up one of ours."""

    CONVERT = auto()
    """From the input to the end of preprocessing."""
    LOWER = auto()
    """Global optimization without hoisting, to get the IR that is analysed."""
    OBSERVE = auto()
    """Stock's own way through its three hoisting runs."""
    HOIST = auto()
    """The same phases on the rewritten IR."""
    FINISH = auto()
    """From the audited IR to the output."""


_REAL = Stage.CONVERT | Stage.HOIST | Stage.FINISH
_ONLY_IN = {
    "compile-from": Stage(0),
    "compile-to": Stage(0),
    "compile-mode": Stage(0),
    "split-input-file": Stage(0),
    "emit-mlir-bytecode": Stage.FINISH,
    "emit-mlir-bytecode-version": Stage.FINISH,
    "output-format": Stage.FINISH,
    DUMP_PHASES: _REAL,
    "mlir-timing": _REAL,
    "mlir-pass-statistics": _REAL,
    "remarks-filter": Stage.FINISH,
    "remarks-output-file": Stage.FINISH,
    "iree-util-hoist-into-globals-print-constexpr-dotgraph-to": Stage.HOIST,
    # It narrows what hoisting and const-eval leave, so it must not run before them.
    "iree-opt-numeric-precision-reduction": Stage.OBSERVE | Stage.HOIST,
} | dict.fromkeys(ARCHIVE_OUTPUTS, Stage.HOIST)
PRINTS_IR = "mlir-print-ir-"
_AFTER_CONVERSION = ("iree-dispatch-creation-", "iree-global-opt-", "iree-stream-")


@dataclass(frozen=True)
class HoistingFlags:
    """What the user's flags say about IREE's own hoisting."""

    hoisting: bool = True
    const_eval: bool = True
    threshold: int = 1 << 20
    tiles_late: bool = False
    """Whether matmuls are data-tiled after the first run."""
    foldable: frozenset[str] = FOLDABLE


def scoped_path(value: str) -> tuple[str, Path]:
    """Splits the `[scope=]path` of a parameter flag."""
    scope, equals, path = value.partition("=")
    return (scope, Path(path)) if equals else ("", Path(value))


@dataclass(frozen=True)
class Flags:
    """Flags for iree-compile, each one word: `--name` or `--name=value`."""

    words: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str], takes_value: Callable[[str], bool]) -> "Flags":
        """Reads flags in any form that iree-compile takes."""
        if isinstance(words, str):
            raise InputError("flags are a list of words, such as ['--iree-opt-level=O2'].")
        joined = join_values(expand_response_files(words), takes_value)
        for word in joined:
            if not is_flag(word) or name_of(word) == "o":
                raise InputError(f"{word} is a second input or output. Give flags only.")
        return cls(tuple(joined))

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, name: str) -> bool:
        return any(name_of(word) == name for word in self.words)

    def values(self, name: str) -> list[str]:
        return [word.partition("=")[2] for word in self.words if name_of(word) == name]

    def value(self, name: str, default: str = "") -> str:
        return (self.values(name) or [default])[-1]

    def is_on(self, name: str, default: bool = False) -> bool:
        return self.value(name).lower() in ("", "true", "1") if name in self else default

    def number(self, name: str, default: int) -> int:
        text = self.value(name, str(default))
        try:
            # LLVM reads a leading zero as octal.
            return int(text, 8 if text.startswith("0") and text.isdecimal() else 0)
        except ValueError:
            raise InputError(f"--{name}={text} is not a whole number of bytes.") from None

    def without(self, *names: str) -> "Flags":
        return Flags(tuple(word for word in self.words if name_of(word) not in names))

    def plus(self, *words: str) -> "Flags":
        """Returns these flags with `words` in place of any of the same name."""
        return Flags(self.without(*map(name_of, words)).words + words)

    def merge(self, defaults: Iterable[str]) -> tuple["Flags", list[str]]:
        """Adds the flags that are not set here. Also returns those that are set otherwise."""
        added, lost = [], []
        for word in defaults:
            name, theirs = name_of(word), Flags((word,))
            if name not in self:
                added.append(word)
            elif theirs.value(name) not in self.values(name) and not (
                theirs.is_on(name) and self.is_on(name)
            ):
                lost.append(word)
        return Flags(self.words + tuple(added)), lost

    def for_stage(self, stage: Stage) -> "Flags":
        """Returns the flags of one run, less those that would repeat or spoil an output."""

        def applies(name: str) -> bool:
            if name.startswith(PRINTS_IR):
                return stage in _REAL
            if stage is Stage.CONVERT and (
                name.startswith(_AFTER_CONVERSION)
                or name in (HOISTING, CONST_EVAL, THRESHOLD, EARLY_DATA_TILING, *LATE_DATA_TILING)
            ):
                return False
            return stage in _ONLY_IN.get(name, stage)

        return Flags(tuple(word for word in self.words if applies(name_of(word))))

    def phase(self, name: str, default: str) -> int:
        """Returns the position in PHASES of `--compile-from` or `--compile-to`."""
        value = self.value(name, default)
        if value not in PHASES:
            raise InputError(f"--{name}={value} is not a phase. Use one of {', '.join(PHASES)}.")
        return PHASES.index(value)

    @property
    def passes_before_hoisting(self) -> list[str]:
        """The passes that a flag asks for, but that IREE runs only with hoisting and const-eval."""
        packs = self.is_on(SUB_BYTE_STORAGE) and self.hoisting.hoisting and self.hoisting.const_eval
        return ["iree-global-opt-pack-sub-byte-quantized-constants"] if packs else []

    @property
    def export(self) -> str:
        """The `[scope=]path` of the archive that weights are exported to, if there is one."""
        return next(filter(None, map(self.value, ARCHIVE_EXPORTS)), "")

    @property
    def owns_export(self) -> bool:
        """Are weights exported, with no other output that holds IREE's own keys for them?"""
        others = (*set(ARCHIVE_OUTPUTS) - set(ARCHIVE_EXPORTS), DUMP_PHASES, "compile-to")
        whole = self.value("compile-mode", "std") == "std" and "compile-from" not in self
        return bool(self.export) and whole and not any(name in self for name in others)

    @property
    def data_tiling(self) -> bool:
        names = (EARLY_DATA_TILING, *LATE_DATA_TILING, "iree-global-opt-data-tiling")
        return any(map(self.is_on, names))

    @property
    def hoisting(self) -> HoistingFlags:
        threshold = self.number(THRESHOLD, HoistingFlags.threshold)
        tiles_late = self.data_tiling and not self.is_on(EARLY_DATA_TILING)
        on_vmvx = (self.values(HOST_BACKENDS) or [""])[0].startswith("vmvx")
        return HoistingFlags(
            hoisting=self.is_on(HOISTING, True),
            const_eval=self.is_on(CONST_EVAL, True),
            threshold=threshold,
            tiles_late=tiles_late,
            foldable=_VMVX_FOLDABLE if on_vmvx else FOLDABLE,
        )
