"""Choosing a policy by measurement: the search, experiments, and where their trials run."""
