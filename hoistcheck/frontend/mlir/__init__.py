"""MLIR input, as text or bytecode."""

from pathlib import Path

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.mlir.nesting import STRINGS_AND_COMMENTS, refuse_deep_nesting
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head
from hoistcheck.support.isolation import call_isolated
from hoistcheck.support.text import decode

_BYTECODE = b"ML\xefR"
_CONTROL = frozenset(range(32)) - frozenset(b"\t\n\r\f")


class MlirFrontend(Frontend):
    def recognises(self, head: bytes, path: Path) -> bool:
        if head.startswith(_BYTECODE):
            return True
        text = decode(head, "replace").encode()
        if _CONTROL.intersection(STRINGS_AND_COMMENTS.sub(b"", text)[:256]):
            return False
        return path.suffix.lower() != ".onnx" or any(w in text for w in (b"func", b"module", b"//"))

    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        head = read_head(path, "model")
        if not head.startswith(_BYTECODE):
            if decode(head, "replace") != head.decode(errors="replace"):
                path = _as_utf8(path, label, _copy_of(path, folder / "text"))
            refuse_deep_nesting(path, label)
        if options.dims:
            job = (path, label, dict(options.dims), _copy_of(path, folder / "fixed"))
            path = call_isolated(f"{__name__}.sizes:fix_sizes", job, label, "MLIR")
        return Source(path, label, self)


def _copy_of(path: Path, folder: Path) -> Path:
    """A copy keeps the file's name, which unnamed weights are called after."""
    folder.mkdir(exist_ok=True)
    return folder / path.name


def _as_utf8(path: Path, label: str, copy: Path) -> Path:
    """iree-compile takes a byte order mark for a syntax error, but any bytes in a string."""
    try:
        text = decode(path.read_bytes(), "surrogateescape")
        copy.write_bytes(text.encode(errors="surrogateescape"))
    except UnicodeError:
        raise InputError(f"{label} is not valid UTF-16 text. Save it as UTF-8.") from None
    return copy
