"""A user's model as a file that iree-compile can read. Its kind is told from its contents."""

import codecs
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.errors import InputError
from hoistcheck.files import read_head
from hoistcheck.frontend.nesting import refuse_deep_nesting
from hoistcheck.frontend.options import OnnxOptions

if TYPE_CHECKING:
    from hoistcheck.frontend.onnx import Imported

STDIN = Path("-")

_BYTECODE = b"ML\xefR"
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = frozenset(range(32)) - frozenset(b"\t\n\r\f")


@dataclass(frozen=True)
class Source:
    """MLIR, as text or bytecode."""

    path: Path
    label: str
    """What messages call the model."""
    from_stdin: bool = False
    onnx: "Imported | None" = None


def open_source(model: Path, options: OnnxOptions, folder: Path) -> Source:
    """Returns a model as MLIR: the file itself where possible, or else a new one in `folder`."""
    label, path = "<stdin>" if model == STDIN else str(model), model
    if model == STDIN or model.is_fifo() or model.is_char_device():
        path = _drain(model, folder / "stdin", label)
    head = read_head(path, "model")
    if head.startswith(b"PK\x03\x04") or b"IREE" in (head[4:8], head[8:12]):
        raise InputError(
            f"{label} is a compiled module or an archive, not a model. "
            "Give MLIR or ONNX; `hoistcheck measure` reads a .vmfb."
        )
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not encoding and not _is_mlir(head, path):
        from hoistcheck.frontend.onnx import import_model

        output = folder / f"{path.stem[:64]}.mlirbc"
        return Source(output, label, onnx=import_model(path, options, output))
    if options.dims:
        raise InputError(f"{label} is MLIR, which has no named dimensions. Remove --dim.")
    if encoding:
        path = _as_utf8(path, encoding, folder / "text" / path.name)
    if not head.startswith(_BYTECODE):
        refuse_deep_nesting(path, label)
    return Source(path, label, from_stdin=model == STDIN)


def _is_mlir(head: bytes, path: Path) -> bool:
    if head.startswith(_BYTECODE):
        return True
    if _CONTROL.intersection(head[:256]):
        return False
    return path.suffix.lower() != ".onnx" or any(w in head for w in (b"func", b"module", b"//"))


def _drain(model: Path, copy: Path, label: str) -> Path:
    """A pipe can be read only once."""
    with copy.open("wb") as sink:
        if model == STDIN:
            shutil.copyfileobj(sys.stdin.buffer, sink)
        else:
            with model.open("rb") as pipe:
                shutil.copyfileobj(pipe, sink)
    if not copy.stat().st_size:
        raise InputError(f"{label} is empty, not a model. Check the command that writes it.")
    return copy


def _as_utf8(path: Path, encoding: str, copy: Path) -> Path:
    """iree-compile takes a byte order mark for a syntax error."""
    copy.parent.mkdir(exist_ok=True)
    try:
        with path.open(encoding=encoding) as text, copy.open("w", encoding="utf-8") as sink:
            shutil.copyfileobj(text, sink)
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None
    return copy
