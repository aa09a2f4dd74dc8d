import codecs
import signal
import tempfile

import pytest

from hoistcheck.support import files, workers
from hoistcheck.support.errors import InputError

KILLED = """
import os, pathlib
from hoistcheck.support import files
with files.temporary_folder() as folder, files.atomic_output(pathlib.Path(output)) as draft:
    (folder / "stage").write_text("large")
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_the_next_run_removes_what_a_killed_one_left(temporary):
    output = temporary / "out" / "model.vmfb"
    output.parent.mkdir()
    with pytest.raises(workers.WorkerError) as caught:
        names = {"output": str(output)}
        workers.call("builtins:exec", KILLED, names, env={"TMPDIR": str(temporary)})
    assert caught.value.ended.status == -signal.SIGKILL
    assert {path.read_text() for path in temporary.glob("*/*") if path.is_file()} >= {
        "large",
        "half",
    }
    with files.temporary_folder():
        files.write_text(output.with_name("other"), "whole")
    assert sorted(path.name for path in temporary.rglob("*")) == ["other", "out"]


def test_what_is_in_use_or_is_not_ours_stays(temporary):
    theirs = [temporary / "hoistcheck.0123abcd.tmp", temporary / "notes"]
    for path in (*theirs, temporary / "notes.hoistcheck-lock"):
        path.touch()
    with files.temporary_folder() as first, files.temporary_folder() as second:
        assert first.is_dir() and second.is_dir() and first != second
    assert all(path.exists() for path in theirs) and not first.exists()


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, mark, encoding):
    (tmp_path / "f").write_bytes(mark + "größe\r\n权重\r".encode(encoding))
    assert files.read_text(tmp_path / "f", "policy") == "größe\n权重\n"


def test_text_in_another_encoding_is_refused_at_its_line(tmp_path):
    (tmp_path / "f").write_bytes("a\nb\ngröße".encode("latin-1"))
    with pytest.raises(InputError, match="f:3: not UTF-8"):
        files.read_text(tmp_path / "f", "policy")
