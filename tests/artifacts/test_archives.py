import numpy as np
import pytest

from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.indexes import Entry
from hoistcheck.support.errors import InputError
from tests.runtime.support import WEIGHT, write_gguf, write_irpa, write_safetensors

ARRAYS = {"w": WEIGHT, "größe": np.arange(32, dtype=np.int8)}
WRITERS = {"irpa": write_irpa, "safetensors": write_safetensors, "gguf": write_gguf}


@pytest.mark.parametrize("kind", WRITERS)
def test_lists_entries_whatever_the_extension(tmp_path, kind):
    arrays = ARRAYS if kind != "safetensors" else {"w": WEIGHT, "b": ARRAYS["größe"]}
    archive = read_archive(WRITERS[kind](tmp_path / "weights.bin", arrays))
    data = archive.path.read_bytes()
    assert archive.format == kind
    assert {e.key: data[e.offset : e.offset + e.length] for e in archive.entries} == {
        key: array.tobytes() for key, array in arrays.items()
    }
    assert archive.overhead_bytes == len(data) - 4096 - 32


def test_a_splat_takes_no_room(tmp_path):
    archive = read_archive(write_irpa(tmp_path / "a.irpa", {}, [("zeros", 1 << 30)]))
    assert archive.entries == (Entry("zeros", None, 1 << 30),)
    assert archive.overhead_bytes == archive.file_bytes


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_off_archive_is_an_error(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "weights", {"w": WEIGHT})
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="weights is cut off or damaged"):
        read_archive(path)


def test_another_kind_of_file_is_an_error(tmp_path):
    np.save(tmp_path / "w.npy", WEIGHT)
    with pytest.raises(InputError, match="not a parameter archive"):
        read_archive(tmp_path / "w.npy")
