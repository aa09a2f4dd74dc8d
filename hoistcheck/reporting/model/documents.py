"""Saved reports: versioned JSON, checked against the records when it is read.

Run as a module, this prints the JSON Schema that is published in docs/.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from hoistcheck.reporting.model.records import SCHEMA, BuildReport, Report
from hoistcheck.reporting.model.upgrades import upgrade
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import check_version, read_head, read_text
from hoistcheck.support.text import decode

_LARGEST_FILE = 1 << 30
_LARGEST_NUMBER = 1 << 63


def is_report(path: Path) -> bool:
    """Does a file look like JSON? A pipe does not, as looking would use it up."""
    if not path.is_file() or path.suffix.lower() == ".json":
        return path.suffix.lower() == ".json"
    text = decode(read_head(path, "model, module or report"), "replace")
    # MLIR can open with its metadata, in `{-# #-}`.
    return bool(re.match(r"\s*\{(?!-#)", text))


def to_text(document: dict[str, Any]) -> str:
    """Returns a document as JSON."""
    return json.dumps(document, indent=2) + "\n"


def read_report(path: Path) -> Report:
    """Reads a saved report, and checks that its figures are consistent."""
    text = read_text(path, "report", _LARGEST_FILE)
    try:
        document = json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_number)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise _damaged(path, cause) from None
    version = document.get("schema") if isinstance(document, dict) else None
    check_version(path, version, SCHEMA)
    if version != SCHEMA or "builds" not in document:
        raise InputError(
            f"{path} is not a report. Save one with `hoistcheck report MODEL -o FILE`."
        )
    try:
        report = upgrade(TypeAdapter(Report).validate_python(document), document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise _damaged(path, f"{where[:100]}: {first['msg'].lower()}") from None
    for problem in _contradictions(report):
        raise _damaged(path, problem)
    return report


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a report, with the records' docstrings as descriptions."""
    config = ConfigDict(use_attribute_docstrings=True)
    # A dataclass takes no configuration of its own, but inherits that of a container.
    definitions = TypeAdapter(list[Report], config=config).json_schema(mode="serialization")[
        "$defs"
    ]
    for definition in definitions.values():
        for each in (definition, *definition.get("properties", {}).values()):
            each.pop("title", None)
            each.pop("default", None)
    root = definitions.pop("Report")
    root["properties"]["schema"] = {"const": SCHEMA}
    root["required"].append("schema")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "hoistcheck report",
        **root,
        "$defs": definitions,
    }


def _number(text: str) -> int | float:
    number = int(text) if text.lstrip("-").isdecimal() else float(text)
    if not abs(number) < _LARGEST_NUMBER or math.isnan(number):
        raise ValueError(f"{text[:30]} is out of range")
    return number


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is cut off or damaged: {cause}. Save the report again.")


def _contradictions(report: Report) -> Iterator[str]:
    if not report.builds:
        yield "it has no builds"
    if len({len(build.samples) for build in report.builds} - {0}) > 1:
        yield "its builds have different numbers of samples"
    if len({len(each.samples) for b in report.builds for each in b.workloads} - {0}) > 1:
        yield "its workloads have different numbers of samples"
    for build in report.builds:
        yield from (f"{problem} under {build.policy[:60]}" for problem in _miscounts(build))
    for chain in report.candidates:
        steps = enumerate(chain.steps)
        if not chain.steps or any(not 0 <= i < n for n, step in steps for i in step.inputs):
            yield f"the chain of {chain.name[:60]} is broken"


def _miscounts(build: BuildReport) -> Iterator[str]:
    rows = build.rows
    if sum(row.file_bytes for row in rows) != build.file_bytes:
        yield "the rows do not add up to the file"
    if build.constants_bytes not in (None, sum(row.memory_bytes or 0 for row in rows)):
        yield "the rows do not add up to the constants"
    figures = (
        *(min(r.file_bytes, r.archive_bytes, r.parameter_bytes, r.load_bytes) for r in rows),
        *(row.seconds for row in build.time_rows),
        *(row.bytes for row in build.scratch_rows),
        *(n for moment in build.timeline for n in astuple(moment) if isinstance(n, int | float)),
    )
    if min(figures, default=0) < 0:
        yield "a size is negative"
    if build.peak and any(rate is not None and rate <= 0 for rate in astuple(build.peak)):
        yield "a peak rate is not positive"
    if any(len(each.inputs) != len(each.ports) for each in build.workloads):
        yield "a workload's inputs do not match its function"
    samples = (*build.samples, *(sample for each in build.workloads for sample in each.samples))
    if any(sample.latency_seconds < 1e-12 for sample in samples):
        yield "a call took no time"


if __name__ == "__main__":
    print(to_text(json_schema()), end="")
