PYTHON ?= python3
BIN := .venv/bin
# Most of what is installed is never imported, so Python compiles each file on its first use.
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Installs Debian packages, if this user may.
APT = [ "$$(id -u)" = 0 ] && apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends

.PHONY: browser demo docs emulator lint test test-aarch64 test-guides test-quick test-versions vulkan x86-emulator

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint docs browser vulkan x86-emulator
	$(BIN)/pytest -q -n 2

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -m "not compiles"

test-aarch64: .venv/installed-dev emulator
	$(BIN)/pytest -q -n 2 tests/codegen tests/pipeline/test_cpus.py --aarch64

test-versions: .venv/installed-dev
	tools/test-versions -n 2

test-guides: emulator
	$(PYTHON) -m tools.pages docs/tutorial.md docs/pytorch.md docs/arm.md docs/cmake.md

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The HTML report is tested in Chromium. Where it cannot be had, those tests skip unless CI is set.
browser:
	-@command -v chromium || command -v chromium-browser || command -v google-chrome || \
	{ $(APT) chromium; }

# Modules are run on older x86-64 CPUs under qemu-user. Those tests skip in the same way.
x86-emulator:
	-@command -v qemu-x86_64 || { $(APT) qemu-user; }

# Vulkan modules are run on lavapipe, Mesa's driver for the CPU. Those tests skip in the same way.
vulkan:
	-@ls /usr/share/vulkan/icd.d/lvp_icd*.json 2>/dev/null || { $(APT) libvulkan1 mesa-vulkan-drivers; }

EMULATOR := qemu-user libc6-arm64-cross libstdc++6-arm64-cross
emulator:
	@{ command -v qemu-aarch64 && [ -e /usr/aarch64-linux-gnu/lib/libstdc++.so.6 ]; } || \
	{ $(APT) $(EMULATOR); } || { echo "Install Debian's $(EMULATOR)." >&2; exit 1; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(PIP) -e ".[$*]"
	touch $@
