"""Intervals for timings. A fresh process is one sample, and no distribution is assumed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations_with_replacement
from statistics import NormalDist, median

from hoistcheck.runtime.records import Interval, Measurement, WorkloadReport

CONFIDENCE = 0.95
_MAX_EXACT_PAIRS = 60


class Verdict(StrEnum):
    """What a ratio's interval shows."""

    FASTER = "faster"
    SLOWER = "slower"
    SAME = "no measurable difference"
    UNKNOWN = "too few rounds to tell"


@dataclass(frozen=True)
class Ratio:
    """One module's time over another's."""

    interval: Interval
    verdict: Verdict


def median_interval(values: Sequence[float]) -> Interval:
    """Returns the median, between the two order statistics that the sign test gives.

    Fewer than six values cannot reach 95%. They give their whole range, with its confidence.
    """
    count = len(values)
    return _trimmed(sorted(values), [math.comb(count, k) / 2**count for k in range(count + 1)])


def paired_ratio(times: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """Returns `times` over `baseline`, pair by pair, so that drift common to a round cancels.

    This is the Hodges-Lehmann estimate of the log ratios, with Wilcoxon's signed-rank interval.
    """
    logs = [math.log(time / base) for time, base in zip(times, baseline, strict=True)]
    averages = sorted(math.exp((a + b) / 2) for a, b in combinations_with_replacement(logs, 2))
    interval = _trimmed(averages, _signed_rank_chances(len(logs)))
    if interval.confidence < CONFIDENCE:
        return Ratio(interval, Verdict.UNKNOWN)
    if interval.high < 1:
        return Ratio(interval, Verdict.FASTER)
    return Ratio(interval, Verdict.SLOWER if interval.low > 1 else Verdict.SAME)


def latency_ratio(
    measurement: Measurement | WorkloadReport, baseline: Measurement | WorkloadReport
) -> Ratio | None:
    """Returns the ratio of two modules measured side by side, or None if one did not run."""
    if not measurement.samples or not baseline.samples:
        return None
    return paired_ratio(
        [sample.latency_seconds for sample in measurement.samples],
        [sample.latency_seconds for sample in baseline.samples],
    )


def separate_verdict(times: Interval, baseline: Interval) -> Verdict:
    """Judges modules that were timed apart. Only intervals that do not meet are a difference."""
    if min(times.confidence, baseline.confidence) < CONFIDENCE:
        return Verdict.UNKNOWN
    if times.high < baseline.low:
        return Verdict.FASTER
    return Verdict.SLOWER if times.low > baseline.high else Verdict.SAME


def _trimmed(ordered: Sequence[float], chances: Sequence[float]) -> Interval:
    """Trims both ends while it can. `chances[k]` is that of k values lying below the true one."""
    trim, tail = 0, chances[0]
    while 2 * (tail + chances[trim + 1]) <= 1 - CONFIDENCE:
        trim += 1
        tail += chances[trim]
    return Interval(median(ordered), ordered[trim], ordered[-1 - trim], 1 - 2 * tail)


def _signed_rank_chances(count: int) -> list[float]:
    total = count * (count + 1) // 2
    if count > _MAX_EXACT_PAIRS:
        normal = NormalDist(total / 2, math.sqrt(total * (2 * count + 1) / 12))
        return [normal.pdf(value) for value in range(total + 1)]
    chances = [1.0] + [0.0] * total
    for rank in range(1, count + 1):
        chances = [(a + b) / 2 for a, b in zip(chances, [0.0] * rank + chances, strict=False)]
    return chances
