"""Benchmarks of hoistcheck against stock IREE, on real models."""
