"""onnxruntime as the reference for a model's outputs."""

import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import utf8_name

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def run(path: str, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Runs the graph as written, in a child process."""
    try:
        session = open_session(Path(path))
        for port in session.get_inputs():
            # IREE's integers are signless.
            if port.type.startswith("tensor(uint"):
                feed[port.name] = feed[port.name].view(f"u{feed[port.name].itemsize}")
        return list(session.run(None, feed))
    except Exception as error:
        raise ToolError(
            f"onnxruntime cannot run {path}: {cause(error)}. Remove --reference."
        ) from None


def open_session(path: Path, edited: bytes | None = None) -> Any:
    """Loads a model with no optimizations, or an edited copy that shares its external data."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Its idle threads would spin while a module runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with utf8_name(path) as name, utf8_name(path.parent) as folder:
        if edited or name != str(path):
            options.add_session_config_entry(_DATA_FOLDER, folder)
        return onnxruntime.InferenceSession(edited or name, options, ["CPUExecutionProvider"])


def cause(error: Exception) -> str:
    said = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status.*? node\. ", "", str(error)
    )
    return said.strip().partition("\n")[0][:300].rstrip(". ")
