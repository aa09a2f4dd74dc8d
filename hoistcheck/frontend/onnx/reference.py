"""onnxruntime as the reference for a model's outputs."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import utf8_name

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def run(path: str, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Runs the graph as written, in a child process."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        with utf8_name(Path(path)) as name, utf8_name(Path(path).parent) as folder:
            if name != str(Path(path)):
                options.add_session_config_entry(_DATA_FOLDER, folder)
            session = onnxruntime.InferenceSession(name, options, ["CPUExecutionProvider"])
        for port in session.get_inputs():
            # IREE's integers are signless.
            if port.type.startswith("tensor(uint"):
                feed[port.name] = feed[port.name].view(f"u{feed[port.name].itemsize}")
        return list(session.run(None, feed))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise ToolError(f"onnxruntime cannot run {path}: {cause}. Remove --reference.") from None
