"""Moved to tuner."""

from hoistcheck.tuning.tuner import tune_model as tune_model
