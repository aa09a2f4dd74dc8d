"""The programs in IREE's runtime wheel, and the way that the runtime words its errors."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

from hoistcheck.support.errors import ToolError
from hoistcheck.support.workers import WorkerError

_LONGEST_CAUSE = 400


def find_tool(name: str) -> Path:
    """Returns one of the wheel's binaries. The one on PATH is a slow Python launcher."""
    package = find_spec("iree._runtime_libs")
    if not package or not package.origin:
        raise ToolError("IREE's runtime is missing. Run `pip install iree-base-runtime`.")
    return Path(package.origin).with_name(f"{name}.exe" if sys.platform == "win32" else name)


def complaint(text: str) -> str:
    """Returns the cause in an IREE status, without source positions and the stack."""
    match = re.search(r"\b[A-Z_]{5,}; (.*)", text, re.DOTALL)
    cause = re.split(r"\n|; *(?:while invoking|stack:)", match[1] if match else text.strip())[0]
    cause = cause.strip(";:. ")
    return cause if len(cause) <= _LONGEST_CAUSE else cause[:_LONGEST_CAUSE] + "..."


def status_code(text: str) -> str | None:
    """Returns the code of an IREE status, such as `OUT_OF_RANGE`."""
    match = re.search(r"\b([A-Z_]{5,}); ", text)
    return match[1] if match else None


def worker_complaint(error: WorkerError) -> str:
    """Returns why a worker that used the runtime gave no answer."""
    if error.raised:
        kind, _, message = error.raised.partition(": ")
        return complaint(message or kind)
    detail = f" ({complaint(error.ended.last_words)})" if error.ended.last_words else ""
    return f"the runtime {error.ended.ending}{detail}"
