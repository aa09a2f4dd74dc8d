"""The repairs, one to a file. `preparation` runs them, and docs/onnx.md says when each applies."""
