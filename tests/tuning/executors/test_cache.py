import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hoistcheck.tuning.executors.cache import Cache, digest

KEY = digest("key")


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "out").mkdir()
    return Cache(tmp_path / "cache", limit=35_000)


def put(cache, key, data, name="module"):
    file = cache.folder.with_name(name)
    file.write_bytes(data)
    cache.store("module", key, [file], {"size": len(data)})


def get(cache, key):
    out = cache.folder.with_name("out")
    return cache.fetch("module", key, out) and (out / "module").read_bytes()


def test_gives_back_what_it_was_given_unless_it_is_off(cache):
    off = Cache(cache.folder, enabled=False)
    put(off, KEY, b"old")
    assert get(cache, KEY) is None
    put(cache, KEY, b"new")
    assert (get(cache, KEY), get(off, KEY), get(cache, digest("other"))) == (b"new", None, None)


def test_no_damage_gives_wrong_content(cache):
    data = bytes(range(200))
    put(cache, KEY, data)
    path = cache.entries()[0].path
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        assert get(cache, KEY) in (None, data)
        path.write_bytes(whole[:at])
        assert get(cache, KEY) is None
        assert not path.exists()


def test_the_entry_used_longest_ago_goes_first(cache):
    keys = [digest(number) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        put(cache, key, bytes(10_000))
        os.utime(cache.entries()[0].path, (age, age))
    get(cache, keys[0])
    put(cache, keys[3], bytes(10_000))
    put(cache, KEY, bytes(40_000))
    assert [bool(get(cache, key)) for key in (*keys, KEY)] == [True, False, True, True, False]


def test_concurrent_runs_see_whole_entries_or_none(cache, caplog):
    def work(number):
        own = cache.folder.with_name(f"run{number}")
        own.mkdir()
        hits = 0
        for turn in range(60):
            value = (turn + number) % 6
            (own / "module").write_bytes(bytes([value]) * 10_000)
            cache.store("module", digest(value), [own / "module"], {})
            if cache.fetch("module", digest(turn % 6), own) is not None:
                assert (own / "module").read_bytes() == bytes([turn % 6]) * 10_000
                hits += 1
            if turn % 20 == number:
                cache.clear()
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4)))
    assert not caplog.records


def test_a_cache_that_cannot_be_written_costs_a_warning(cache, caplog):
    cache.folder.write_text("a file")
    put(cache, KEY, b"data")
    assert get(cache, KEY) is None
    assert "HOISTCHECK_CACHE_DIR" in caplog.text
