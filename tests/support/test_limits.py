import pytest

from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.limits import ProcessLimits, limits_for


def file_of(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def test_a_tiny_model_gets_under_a_gigabyte_and_a_large_one_many_times_its_size(tmp_path):
    tiny = limits_for([file_of(tmp_path / "tiny", 3000)])
    assert (tiny.seconds, tiny.memory_bytes < 10**9) == (124, True)
    large = limits_for([file_of(tmp_path / "large", 10**9)])
    assert (large.seconds > 3600, large.memory_bytes > 64 * 10**9) == (True, True)


def test_external_data_counts_and_other_inputs_do_not(tmp_path):
    model, data = file_of(tmp_path / "model", 0), file_of(tmp_path / "data", 10**9)
    alone, whole = limits_for([model]), limits_for([data])
    with claims.tracking():
        claims.reads(file_of(tmp_path / "x.npy", 10**9), "NumPy array")
        assert limits_for([model]) == alone
        claims.reads(data, claims.MODEL_DATA)
        assert limits_for([model]) == whole


def test_the_environment_sets_or_lifts_them(monkeypatch):
    monkeypatch.setenv("HOISTCHECK_TIME_LIMIT", "2h")
    monkeypatch.setenv("HOISTCHECK_MEMORY_LIMIT", "0")
    assert limits_for([]) == ProcessLimits(7200, None)
    monkeypatch.setenv("HOISTCHECK_MEMORY_LIMIT", "lots")
    with pytest.raises(InputError, match="HOISTCHECK_MEMORY_LIMIT: 'lots' is not a size"):
        limits_for([])
