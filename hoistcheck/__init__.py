"""Keeps quantized weights compact when IREE compiles them, and measures the result."""

from hoistcheck.version import __version__

__all__ = ["__version__"]
