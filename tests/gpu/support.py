"""The flags for each kind of GPU, and calls on this machine's Vulkan device."""

import os
from functools import cache

import pytest

import hoistcheck
from hoistcheck.calling.program import open_device
from tests.generators.running import Failed, isolated

VULKAN = ("--iree-hal-target-device=vulkan",)
"""The default target has only 32-bit types."""
VALHALL = (*VULKAN, "--iree-vulkan-target=valhall4")
ADRENO = (*VULKAN, "--iree-vulkan-target=adreno")
CUDA = ("--iree-hal-target-device=cuda",)


def in_child(function):
    """A driver starts threads, and later tests fork this process."""
    (result,) = isolated(lambda _: function(), [None], 120)
    return result


@cache
def _obstacle():
    return in_child(lambda: open_device("vulkan") and None)


def require_vulkan():
    if failed := _obstacle():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{failed.cause}. `make vulkan` installs lavapipe, as root on Debian.")


def run_on_vulkan(module, *calls):
    """Returns the outputs for each list of inputs."""
    require_vulkan()
    results = in_child(lambda: list(map(hoistcheck.load(module, driver="vulkan").run, calls)))
    assert not isinstance(results, Failed), results.cause
    return results
