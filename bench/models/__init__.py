"""The benchmark models: public checkpoints, quantized here and kept in the user's cache.

Building a model needs the `bench` extra and Hugging Face. Using a cached one needs neither.
"""

from bench.models.cache import BenchModel, get
from bench.models.catalog import HEADLINE, MODELS

__all__ = ["HEADLINE", "MODELS", "BenchModel", "get"]
