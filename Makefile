PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: browser demo test lint

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint browser
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The HTML report is tested in Chromium. Where it cannot be had, those tests skip unless CI is set.
browser:
	-@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	{ [ "$$(id -u)" = 0 ] && apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(PIP) -e ".[$*]"
	touch $@
