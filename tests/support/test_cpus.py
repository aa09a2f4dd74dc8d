import pytest

from hoistcheck.calling import drivers
from hoistcheck.support import processes
from hoistcheck.support.cpus import Cpu

WATCHED = {"avx", "avx2", "fma", "avx512f", "avx512vnni", "neon", "dotprod", "i8mm"}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2,-avx2", "avx"),
        ("-avx2,+avx2", "avx avx2"),
        ("+avx512vnni", "avx avx2 fma avx512f avx512vnni"),
        ("+avx512vnni,-avx512f", "avx avx2 fma"),
        ("+avx512vnni,-fma", "avx avx2"),
        ("+avx512vnni,-sse4.2,+fma", "avx fma"),
        ("+v8.6a,-i8mm", "neon dotprod"),
        ("+dotprod,-neon", ""),
        ("", ""),
    ],
)
def test_features_apply_in_order_with_all_that_they_imply(features, expected):
    assert WATCHED & set(Cpu("", features).enabled) == set(expected.split())


def test_absent_features_are_read_whatever_the_line_ends(monkeypatch):
    report = processes.Finished(0, b"avx2      1\r\navx512f   0\r\nxop       0\r\n", b"")
    monkeypatch.setattr(processes, "run", lambda *_: report)
    monkeypatch.setattr(drivers, "_features", drivers._features.__wrapped__)
    assert drivers.absent_features() == {"avx512f", "xop"}
