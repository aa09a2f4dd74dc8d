"""Compares each build's outputs with the first's, and with those of the source's own runtime."""

from collections.abc import Mapping, Sequence

from hoistcheck.frontend.base import Source
from hoistcheck.support.errors import InputError
from hoistcheck.verify.outputs import Array, compare_outputs
from hoistcheck.verify.records import Agreement


def require_reference(source: Source, *, run: bool) -> None:
    """Raises InputError unless the source's own runtime can serve as the reference."""
    if not source.frontend.reference:
        raise InputError(f"{source.label} has no runtime of its own. Remove --reference.")
    if not run:
        raise InputError("--reference compares outputs, and --no-run gives none. Remove one.")
    if source.frontend.reference == "onnxruntime" and source.label == "<stdin>":
        raise InputError("onnxruntime cannot read a model from stdin. Name a file.")


def compare_builds(
    builds: Mapping[str, Sequence[Array]],
    tolerance: float,
    names: Sequence[str],
    references: Mapping[str, tuple[Sequence[Array], float]],
) -> dict[str, list[Agreement]]:
    """Compares each build's outputs, called `names`, with the first's and with each reference's.

    A reference comes with a tolerance of its own.
    """
    first = next(iter(builds))
    agreements: dict[str, list[Agreement]] = {}
    for build, outputs in builds.items():
        others = [] if build == first else [(first, (builds[first], tolerance))]
        agreements[build] = []
        for name, (expected, allowed) in (*others, *references.items()):
            found = compare_outputs(outputs, expected, allowed, names)
            agreements[build].append(
                Agreement(
                    reference=name, passed=found.passed, error=found.error, summary=found.summary
                )
            )
    return agreements
