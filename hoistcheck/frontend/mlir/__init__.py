"""MLIR input, as text or bytecode."""

import codecs
import shutil
from pathlib import Path

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.mlir.nesting import refuse_deep_nesting
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError

_BYTECODE = b"ML\xefR"
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = frozenset(range(32)) - frozenset(b"\t\n\r\f")


class MlirFrontend(Frontend):
    def recognises(self, head: bytes, path: Path) -> bool:
        if head.startswith((_BYTECODE, *_MARKS)):
            return True
        if _CONTROL.intersection(head[:256]):
            return False
        return path.suffix.lower() != ".onnx" or any(w in head for w in (b"func", b"module", b"//"))

    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        if options.dims:
            raise InputError(f"{label} is MLIR, which has no named dimensions. Remove --dim.")
        with path.open("rb") as file:
            head = file.read(len(_BYTECODE))
        if encoding := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            path = _as_utf8(path, encoding, folder / "text" / path.name)
        if head != _BYTECODE:
            refuse_deep_nesting(path, label)
        return Source(path, label, self)


def _as_utf8(path: Path, encoding: str, copy: Path) -> Path:
    """iree-compile takes a byte order mark for a syntax error."""
    copy.parent.mkdir(exist_ok=True)
    try:
        with path.open(encoding=encoding) as text, copy.open("w", encoding="utf-8") as sink:
            shutil.copyfileobj(text, sink)
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None
    return copy
