"""TFLite input. The work runs in a child process, so this module imports none of its libraries."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head
from hoistcheck.support.isolation import call_isolated

_logger = logging.getLogger(__name__)
_IDENTIFIER = b"TFL3"
_PACKAGES = ("ai_edge_litert",)


class TfliteFrontend(Frontend):
    reference = "LiteRT"
    original = f"{__name__}.original:TfliteOriginal"

    def recognises(self, head: bytes, path: Path) -> bool:
        return head[4:8] == _IDENTIFIER or path.suffix.lower() == ".tflite"

    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        if read_head(path, "model")[4:8] != _IDENTIFIER:
            raise InputError(
                f"{label} is not a TFLite model: it does not start with the format's identifier. "
                "Download or export it again, or give it the name of its own format."
            )
        if not all(map(find_spec, _PACKAGES)):
            raise InputError(
                f"{label} is a TFLite model, which takes the extra hoistcheck[tflite] to read. "
                "Run `pip install ai-edge-litert`."
            )
        output = folder / f"{path.stem[:64]}.mlirbc"
        imported = _call("importing:import_file", path, label, options, output)
        for note in imported.notes:
            _logger.info("%s: %s", label, note)
        source = Source(
            output,
            label,
            self,
            imported=True,
            flags=imported.flags,
            reference_rounds=imported.is_hybrid,
            operators=imported.operators,
            options=options,
        )
        return replace(source, input_names=imported.input_names, output_names=imported.output_names)

    def run_reference(
        self, source: Source, inputs: Sequence[Any], function: str | None = None
    ) -> Sequence[Any]:
        assert source.original
        return list(_call("litert:run", source.original, source.label, function, inputs))


def _call(job: str, path: Path, label: str, *arguments: object) -> Any:
    return call_isolated(f"{__name__}.{job}", (path, label, *arguments), label, "LiteRT")
