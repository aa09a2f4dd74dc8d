"""GGUF input. A file holds weights and settings but no graph, so its decoder is written here.

The work runs in a child process, so this module imports neither `gguf` nor the compiler.
"""

import logging
from importlib.util import find_spec
from pathlib import Path

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.gguf.reading import MAGIC, read_model
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from hoistcheck.support.isolation import call_isolated

_logger = logging.getLogger(__name__)


class GgufFrontend(Frontend):
    unverifiable = "llama.cpp, which runs GGUF, is not among hoistcheck's dependencies"

    def recognises(self, head: bytes, path: Path) -> bool:
        return head.startswith(MAGIC) or path.suffix.lower() == ".gguf"

    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        model = read_model(path, label)
        if not find_spec("gguf"):
            raise InputError(
                f"{label} is a GGUF file, which takes the extra hoistcheck[gguf] to read. "
                "Run `pip install gguf`."
            )
        output = folder / f"{path.stem[:64]}.mlirbc"
        job = f"{__name__}.importing:import_model"
        interface, warnings = call_isolated(job, (model, options, output), label, "llama.cpp")
        for warning in warnings:
            _logger.warning("%s: %s", label, warning)
        return Source(
            output,
            label,
            self,
            imported=True,
            input_names=tuple(port.name for port in interface.inputs),
            output_names=tuple(port.name for port in interface.outputs),
            data_files=tuple(each for each in model.files if each != path),
            options=options,
        )
