from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from hoistcheck.artifacts.records import Function, Port
from hoistcheck.runtime.inputs import choose_function, prepare_call
from hoistcheck.runtime.options import Input, RunOptions
from hoistcheck.support.errors import InputError
from tests.runtime.support import with_functions

IDS = np.arange(16).reshape(2, 8)
FLAGS = np.array([True, False, True])
HALF = np.array([1.5, -2], np.float16)


@pytest.fixture
def module():
    """What a torch module tells of itself: no names, and nothing of an input that is not used."""
    ports = (
        Port("input0", "tensor", "i64", (None, 8)),
        Port("input1", "tensor"),
        Port("input2", "tensor", "f16", (2,)),
    )
    return with_functions(
        Function("forward", ports, (), False), Function("forward$async", ports, (), True)
    )


def arrays(module, *inputs, **options):
    return prepare_call(module, RunOptions(inputs=inputs, **options)).arrays


def named(module):
    function = module.functions[0]
    ports = (replace(p, name=n) for p, n in zip(function.inputs, ("ids", "u", "h"), strict=True))
    return with_functions(replace(function, inputs=tuple(ports)))


def taking(module, element, shape):
    function = Function("main", (Port("x", "tensor", element, shape),), (), False)
    return replace(module, functions=(function,))


def test_the_seed_decides_the_values(module):
    first, again, other = (arrays(module, seed=seed, dynamic_size=4) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])
    assert not np.array_equal(first[2], other[2])


@pytest.mark.parametrize("element", ["i1", "i8", "ui16", "i64"])
def test_integers_serve_as_indices_and_as_masks(module, element):
    (values,) = arrays(taking(module, element, (500, 2)))
    assert set(values.ravel().tolist()) == {0, 1}
    assert values[:, 0].all()


def test_dynamic_sizes(module):
    call = prepare_call(module, RunOptions())
    assert call.arrays[0].shape == (1, 8)
    assert "taken as 1" in call.notes[0]
    assert arrays(module, dynamic_size=5)[0].shape == (5, 8)
    call = prepare_call(named(module), RunOptions(shapes={"ids": (3, 8)}))
    assert (call.arrays[0].shape, call.notes) == ((3, 8), ())
    with pytest.raises(InputError, match=r"it is 3x9, and the input is \?x8xi64"):
        arrays(module, shapes={"0": (3, 9)})
    with pytest.raises(InputError, match="smaller --shape"):
        arrays(module, dynamic_size=10**12)


def test_files_by_position_and_by_name(module, tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "h.npy", HALF)
    np.savez(tmp_path / "plain.npz", IDS, FLAGS, HALF)
    np.savez(tmp_path / "ordered.npz", ids=IDS, u=FLAGS, h=HALF)
    np.savez_compressed(tmp_path / "shuffled.npz", h=HALF, ids=IDS, u=FLAGS)
    for found in (
        arrays(module, Input(tmp_path / "plain.npz")),
        arrays(module, Input(f"{tmp_path}/ordered.npz")),
        arrays(named(module), Input(tmp_path / "shuffled.npz")),
        arrays(module, Input(tmp_path / "h.npy", "2"), Input(tmp_path / "ids.npy"), Input(FLAGS)),
    ):
        np.testing.assert_equal(found, (IDS, FLAGS, HALF))


def test_taking_named_arrays_in_order_is_noted(module, tmp_path):
    np.savez(tmp_path / "in.npz", ids=IDS, u=FLAGS, h=HALF)
    (note,) = prepare_call(module, RunOptions(inputs=[Input(tmp_path / "in.npz")])).notes
    assert "in this order: ids, u, h" in note


def test_inputs_that_are_not_given_keep_their_generated_values(module):
    np.testing.assert_equal(arrays(module, Input(IDS))[2], arrays(module)[2])


@pytest.mark.parametrize(
    ("element", "given", "expected"),
    [
        ("i32", np.array([1, -2], np.int64), [1, -2]),
        ("i32", np.array([1, 2], ">i4"), [1, 2]),
        ("i8", np.array([255, 1], np.uint8), [-1, 1]),
        ("i1", np.array([0, 1]), [False, True]),
        ("f32", np.array([0.5, -np.inf]), [0.5, -np.inf]),
        ("bf16", np.array([1.5, 2], ml_dtypes.bfloat16), [1.5, 2]),
        ("i32", np.array([1, 1 << 40]), None),
        ("i32", np.array([1.5, 2]), None),
        ("ui8", np.array([-1, 2]), None),
        ("f16", np.array([1e9, 2]), None),
        ("f32", np.array([1j, 2]), None),
        ("f32", np.array(["a", "b"]), None),
    ],
)
def test_a_file_of_another_type_is_converted_or_refused(module, tmp_path, element, given, expected):
    np.save(tmp_path / "x.npy", given)
    call = taking(module, element, (2,)), Input(tmp_path / "x.npy")
    if expected is None:
        with pytest.raises(InputError, match=f"x.npy does not fit .* cannot be held in {element}"):
            arrays(*call)
    else:
        assert arrays(*call)[0].tolist() == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([Input(IDS), Input(FLAGS), Input(HALF), Input(HALF)], "one too many"),
        ([Input(IDS, "0"), Input(IDS, "input0")], "given twice"),
        ([Input(IDS, "tokens")], "no input 'tokens'"),
        ([Input(HALF)], "it is 2, and the input is"),
    ],
)
def test_inputs_that_do_not_match(module, inputs, message):
    with pytest.raises(InputError, match=message):
        arrays(module, *inputs)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_cut_off_file_is_an_error(module, tmp_path, save):
    path = tmp_path / "inputs"
    with path.open("wb") as file:
        save(file, IDS)
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="inputs"):
            arrays(module, Input(path))


def test_choosing_the_function(module):
    assert choose_function(module, None).name == "forward"
    with pytest.raises(InputError, match=r"no function 'main'.*: forward\.$"):
        choose_function(module, "main")
    with pytest.raises(InputError, match=r"several functions.*fine, spins"):
        choose_function(
            with_functions(*(Function(n, (), (), False) for n in ("fine", "spins"))), None
        )
