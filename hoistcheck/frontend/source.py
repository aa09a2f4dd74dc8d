"""Opens a user's model with the front end that recognises its contents."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.foreign import refuse_foreign_file, refuse_foreign_folder
from hoistcheck.frontend.gguf import GgufFrontend
from hoistcheck.frontend.mlir import MlirFrontend
from hoistcheck.frontend.onnx import OnnxFrontend
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.tflite import TfliteFrontend
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

STDIN = Path("-")

FRONTENDS: list[Frontend] = [GgufFrontend(), TfliteFrontend(), MlirFrontend(), OnnxFrontend()]
"""The first that recognises a file opens it. ONNX has no signature, so it takes all the rest."""


def open_source(model: Path, options: OnnxOptions, folder: Path) -> Source:
    """Returns a model as MLIR: the file itself where possible, or else a new one in `folder`."""
    label, path = "<stdin>" if model == STDIN else str(model), model
    if model == STDIN or model.is_fifo() or model.is_char_device():
        path = _drain(model, folder / "stdin", label)
    refuse_foreign_folder(path, label)
    head = read_head(path, claims.MODEL)
    refuse_foreign_file(head, path, label)
    frontend = next(each for each in FRONTENDS if each.recognises(head, path))
    if options.cache_type and not isinstance(frontend, GgufFrontend):
        raise InputError(
            f"{label} is not a GGUF file, and sets the type of any cache itself. "
            "Leave out --cache-type."
        )
    source = frontend.open(path, label, options, folder)
    for data in source.data_files:
        claims.reads(data, claims.MODEL_DATA)
    return replace(source, original=path, from_stdin=model == STDIN and not source.imported)


def _drain(model: Path, copy: Path, label: str) -> Path:
    """A pipe can be read only once."""
    with copy.open("wb") as sink:
        if model == STDIN:
            claims.reads(Path("on stdin"), claims.MODEL, descriptor=0)
            shutil.copyfileobj(sys.stdin.buffer, sink)
        else:
            with model.open("rb") as pipe:
                shutil.copyfileobj(pipe, sink)
    if not copy.stat().st_size:
        raise InputError(f"{label} is empty, not a model. Check the command that writes it.")
    return copy
