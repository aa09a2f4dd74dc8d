"""Moved to views."""

from hoistcheck.tuning.views.policy_file import write_policy as write_policy
