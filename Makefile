PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(PIP) -e ".[$*]"
	touch $@
