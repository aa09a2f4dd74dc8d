import os
from pathlib import Path

from hoistcheck.cli import main
from hoistcheck.tuning.executors.cache import Cache, digest
from tests.tuning.fixtures import run_json, sandbox  # noqa: F401


def test_shows_and_clears_only_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOISTCHECK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HOISTCHECK_CACHE_SIZE", "2 MB")
    Cache.from_environment().store("ir", digest(1), [Path("model.mlir")], {})
    abandoned, in_writing = (Path(f".ir-{digest(n)}.zip.0a1b.tmp") for n in (2, 3))
    abandoned.touch()
    in_writing.touch()
    os.utime(abandoned, (0, 0))
    shown = run_json(capsys, "cache")
    assert (shown["kinds"]["ir"]["entries"], shown["limit_bytes"]) == (1, 2_000_000)
    assert shown["bytes"] == Path(f"ir-{digest(1)}.zip").stat().st_size
    assert main(["cache", "clear"]) == 0
    assert "Removed 1 entry" in capsys.readouterr().out
    assert set(Path().iterdir()) == {Path("model.mlir"), in_writing}


def test_says_when_it_is_off_or_misconfigured(monkeypatch, capsys):
    monkeypatch.setenv("HOISTCHECK_NO_CACHE", "1")
    assert main(["cache"]) == 0
    assert "turned off" in capsys.readouterr().out
    monkeypatch.setenv("HOISTCHECK_CACHE_SIZE", "plenty")
    assert main(["cache"]) == 2
    assert "HOISTCHECK_CACHE_SIZE: 'plenty' is not a size" in capsys.readouterr().err
