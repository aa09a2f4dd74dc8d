"""onnxruntime as the reference for a model's outputs."""

from typing import Any

from numpy.typing import NDArray

from hoistcheck.support.errors import ToolError


def run(path: str, feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Runs the graph as written, in a child process."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for port in session.get_inputs():
            # IREE's integers are signless.
            if port.type.startswith("tensor(uint"):
                feed[port.name] = feed[port.name].view(f"u{feed[port.name].itemsize}")
        return list(session.run(None, feed))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise ToolError(f"onnxruntime cannot run {path}: {cause}. Remove --onnxruntime.") from None
