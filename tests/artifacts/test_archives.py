import random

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
    archive = read_archive(WRITERS[kind](tmp_path / "weights.bin", ARRAYS))
    data = archive.path.read_bytes()
    assert archive.format == kind
    assert {e.key: data[e.offset : e.offset + e.length] for e in archive.entries} == {
        key: array.tobytes() for key, array in ARRAYS.items()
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


@pytest.mark.parametrize(
    ("code", "block"),
    [(30, (1, 2)), (24, (1, 1)), (39, (32, 17)), (12, (256, 144)), (16, (256, 66))],
    ids=["bf16", "i8", "mxfp4", "q4_k", "iq2_xxs"],
)
def test_each_gguf_type_has_its_size(tmp_path, code, block):
    arrays = {"a": WEIGHT.ravel()[: 3 * block[1]], "b": WEIGHT.ravel()[-block[1] :]}
    archive = read_archive(write_gguf(tmp_path / "w", arrays, code, block, alignment=128))
    data = archive.path.read_bytes()
    found = [data[entry.offset :][: entry.length] for entry in archive.entries]
    assert found == [array.tobytes() for array in arrays.values()]


def test_a_gguf_type_from_the_future_reaches_up_to_the_next_tensor(tmp_path):
    archive = read_archive(write_gguf(tmp_path / "w", ARRAYS, code=200))
    assert [entry.length for entry in archive.entries] == [4096, 32]


@pytest.mark.parametrize(
    ("version", "form"), [(b"\1\0\0\0", "version 1"), (b"\0\0\0\3", "big-endian")]
)
def test_a_sound_archive_that_cannot_be_read_is_not_called_damaged(tmp_path, version, form):
    (tmp_path / "w").write_bytes(b"GGUF" + version + bytes(24))
    with pytest.raises(InputError, match=f"is {form} GGUF, which is not supported"):
        read_archive(tmp_path / "w")


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_gives_a_short_error_or_entries_inside_the_file(tmp_path, kind):
    path, rng, refused = WRITERS[kind](tmp_path / "w", ARRAYS), random.Random(0), 0
    sound = path.read_bytes()
    for _ in range(400):
        data = bytearray(sound)
        data[rng.randrange(260)] = rng.choice([0, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            assert 0 <= read_archive(path).overhead_bytes <= len(data)
        except InputError as error:
            assert len(str(error)) < len(str(path)) + 300
            refused += 1
    assert 40 < refused < 400
