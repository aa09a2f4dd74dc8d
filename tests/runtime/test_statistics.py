import numpy as np
import pytest

from hoistcheck.runtime.records import Interval
from hoistcheck.runtime.statistics import Verdict, median_interval, paired_ratio


def test_the_median_interval_matches_the_sign_test():
    assert median_interval([3.0]) == Interval(3, 3, 3, 0)
    assert median_interval([5, 1, 3]) == Interval(3, 1, 5, 0.75)
    assert median_interval(range(1, 7)) == Interval(3.5, 1, 6, 1 - 2 / 64)
    assert median_interval(range(1, 11)) == Interval(5.5, 2, 9, 1 - 22 / 1024)


@pytest.mark.parametrize("count", [6, 15, 70])
def test_intervals_cover_the_truth_as_often_as_they_claim(count):
    rng, trials = np.random.default_rng(0), 400
    medians = ratios = 0
    for _ in range(trials):
        drift, a, b = np.exp(rng.standard_t(2, (3, count)).clip(-50, 50) * 0.1)
        one = median_interval(a.tolist())
        pair = paired_ratio((1.2 * a * drift).tolist(), (b * drift).tolist()).interval
        medians += one.low <= 1 <= one.high
        ratios += pair.low <= 1.2 <= pair.high
    assert min(one.confidence, pair.confidence) >= 0.95
    assert medians / trials == pytest.approx(one.confidence, abs=0.025)
    assert ratios / trials == pytest.approx(pair.confidence, abs=0.025)


def test_pairing_sees_a_small_difference_through_drift():
    baseline = [1.0, 3.0, 1.5, 2.0, 5.0, 1.2]
    slower = [time * 1.02 for time in baseline]
    assert paired_ratio(slower, baseline).interval.median == pytest.approx(1.02)
    assert paired_ratio(slower, baseline).verdict is Verdict.SLOWER
    assert paired_ratio(baseline, slower).verdict is Verdict.FASTER
    assert paired_ratio(baseline[::-1], baseline).verdict == "no measurable difference"
    assert paired_ratio(baseline, baseline).verdict is Verdict.SAME
    assert paired_ratio(slower[:5], baseline[:5]).verdict is Verdict.UNKNOWN
