"""The former home of `quantizes_activations`."""

from hoistcheck.pipeline.building import Build
from hoistcheck.verify import builds


def quantizes_activations(build: Build) -> bool:
    assert build.ir
    return builds.quantizes_activations(build.ir)
