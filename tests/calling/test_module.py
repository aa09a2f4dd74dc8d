"""`hoistcheck.load`, and calls by name and by position."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import psutil
import pytest

import hoistcheck
from hoistcheck import InputError
from hoistcheck.artifacts.interface import PortInfo, build_interface
from tests.calling.models import WIDTH, Named, reflected
from tests.programs import command
from tests.runtime.support import CPU, PARAMETER_DIES, TORCH, WEIGHT, build, write_irpa

pytestmark = pytest.mark.compiles

ROOT = Path(__file__).parents[2]
FEED = {
    "pixels": np.array([[100, 0, 1], [7, 8, 127]], np.uint8),
    "left": np.array([1.5, -2, 3], np.float32),
    "right": np.array([0.5, 4, 3], np.float32),
    "half": np.array(0.25, np.float16),
    "unused": np.array([True, False]),
}
PLAIN = """
util.global private mutable @count = 0 : i32
func.func @main(%x: tensor<?x2xi8>, %y: tensor<2xbf16>) -> (tensor<?x2xi8>, tensor<2xbf16>) {
  %sum = arith.addi %x, %x : tensor<?x2xi8>
  return %sum, %y : tensor<?x2xi8>, tensor<2xbf16>
}
func.func @add(%x: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %fits = arith.cmpi sge, %x, %zero : i32
  cf.assert %fits, "node 'counter' (Add): its input is negative"
  %old = util.global.load @count : i32
  %new = arith.addi %old, %x : i32
  util.global.store %new, @count : i32
  return %new : i32
}"""


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """An ONNX model of several element types, and its module."""
    net = Named()
    pixels = net.port("pixels", "u8", "rows", 3)
    left, right = (net.port(name, "f32", None) for name in ("left", "right"))
    half = net.port("half", "f16")
    net.port("unused", "bool", 2)
    # numpy.savez would take the last name for its own argument.
    results = {
        "doubled": net.op("Add", pixels, pixels),
        "less": net.op("Less", left, right),
        "file": net.op("Neg", half),
    }
    for node, name in zip(net.nodes, results, strict=True):
        node.name, node.output[0] = f"the {node.op_type}", net.output(name)
    model = net.save(tmp_path_factory.mktemp("named"))
    return model, hoistcheck.compile(model, model.with_suffix(".vmfb")).output


@pytest.fixture
def module(named):
    return hoistcheck.load(named[1])


def assert_right(results, model):
    session = onnxruntime.InferenceSession(model)
    assert list(results) == [each.name for each in session.get_outputs()]
    for actual, expected in zip(results.values(), session.run(None, FEED), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_ports_have_the_sources_names_types_and_sizes(module):
    assert module.inputs == (
        ("pixels", np.uint8, ("rows", 3)),
        ("left", np.float32, (None,)),
        ("right", np.float32, (None,)),
        ("half", np.float16, ()),
        ("unused", np.bool_, (2,)),
    )
    assert [(each.name, each.dtype) for each in module.outputs] == [
        ("doubled", np.uint8),
        ("less", np.bool_),
        ("file", np.float16),
    ]


@pytest.mark.parametrize(("threads", "driver"), [(None, "local-sync"), (3, "local-task")])
def test_results_come_by_name_in_the_sources_types(named, threads, driver):
    module = hoistcheck.load(named[1], threads)
    results = module.run(dict(reversed(FEED.items())))
    assert (module.driver, results["doubled"][0, 0]) == (driver, 200)
    assert_right(results, named[0])


def test_each_thread_that_is_asked_for_is_started(named):
    def started(threads):
        before = {thread.id for thread in psutil.Process().threads()}
        module = hoistcheck.load(named[1], threads)
        module.run(FEED)
        return len({thread.id for thread in psutil.Process().threads()} - before)

    assert started(7) - started(2) == 5


def test_an_array_may_lie_in_memory_in_any_way_and_a_list_will_do(module, named):
    feed = {
        "pixels": np.asfortranarray(FEED["pixels"]),
        "left": FEED["left"].astype(">f4"),
        "right": [0.5, 4, 3],
        "half": 0.25,
        "unused": [True, False],
    }
    assert_right(module.run(feed), named[0])
    assert module.run(FEED | {"pixels": FEED["pixels"][:0]})["doubled"].shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel": 1}, "has no input 'pixel'. Its inputs are pixels, left, right, half, unused."),
        ({"pixels": None}, "also needs pixels: uint8[rows, 3]."),
        ({"pixels": np.zeros((1, 3), np.int8)}, "must be uint8[rows, 3], and its type is int8."),
        ({"left": np.zeros(3)}, "must be float32[?], and its type is float64."),
        ({"pixels": np.zeros((3, 1), np.uint8)}, "uint8[rows, 3], and its shape is [3, 1]."),
        ({"half": np.zeros(1, np.float16)}, "must be float16[], and its shape is [1]."),
        ({"pixels": [[1, 2, 256]]}, "it has values that uint8 cannot hold."),
        ({"pixels": [[1, 2, 0.5]]}, "it has values that uint8 cannot hold."),
        ({"pixels": [[1, 2], [3]]}, "and it is not an array"),
        ({"left": "text"}, "must be float32[?], and its type is <U4."),
        ({"left": np.zeros(2, np.float32)}, "node 'the Less'"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(module, named, change, message):
    feed = {name: value for name, value in (FEED | change).items() if value is not None}
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        module.run(feed)
    assert "\n" not in str(caught.value)
    assert_right(module.run(FEED), named[0])


def test_results_outlive_the_next_call_and_the_module(named):
    module = hoistcheck.load(named[1])
    results = module.run(FEED)
    for value in range(20):
        module.run(FEED | {"pixels": np.full((2, 3), value, np.uint8)})
    del module
    gc.collect()
    assert all(array.flags.owndata and array.flags.writeable for array in results.values())
    assert_right(results, named[0])


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_may_share_a_module(named, threads):
    module = hoistcheck.load(named[1], threads)

    def is_right(number):
        pixels = np.full((1 + number % 50, 3), number % 128, np.uint8)
        return np.array_equal(module.run(FEED | {"pixels": pixels})["doubled"], 2 * pixels)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))


def test_calls_leave_no_memory_behind(module):
    def resident_after(calls):
        for _ in range(calls):
            module.run(FEED)
        return psutil.Process().memory_info().rss

    warm = resident_after(500)
    assert resident_after(10_000) - warm < 200_000


SUMMED = """
func.func @main(%count: tensor<?xi64>) -> tensor<f32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1.0 : f32
  %read = tensor.extract %count[%zero] : tensor<?xi64>
  %size = arith.index_cast %read : i64 to index
  %room = tensor.empty(%size) : tensor<?xf32>
  %ones = linalg.fill ins(%one : f32) outs(%room : tensor<?xf32>) -> tensor<?xf32>
  %kept = util.optimization_barrier %ones : tensor<?xf32>
  %tied = flow.tensor.tie_shape %kept : tensor<?xf32>{%size}
  %first = tensor.extract_slice %tied[0] [1] [1] : tensor<?xf32> to tensor<f32>
  %sum = arith.addf %first, %first : tensor<f32>
  return %sum : tensor<f32>
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults")
def test_scratch_serves_the_next_call_and_does_not_pile_up(tmp_path):
    import resource

    module, count = hoistcheck.load(build(tmp_path, SUMMED), threads=1), 25_000_000
    before = psutil.Process().memory_info().rss
    assert module.run([[count]]) == [2]
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    module.run([[count]])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 40
    for more in range(1, 7):
        module.run([[count + 4096 * more]])
        assert psutil.Process().memory_info().rss - before < 4 * count * 1.5
    module.run([[1, 0]])
    assert psutil.Process().memory_info().rss - before < 4 * count * 0.5


def test_an_error_may_outlive_its_module(tmp_path):
    source = """func.func @main(%x: tensor<9xf32>, %fits: i32) -> tensor<9xf32> {
      %bit = arith.trunci %fits : i32 to i1
      cf.assert %bit, "it does not fit"
      return %x : tensor<9xf32>
    }"""
    script = """import gc, sys, hoistcheck
for _ in range(20):
    try:
        hoistcheck.load(sys.argv[1], threads=1).run([[0.0] * 9, 0])
    except hoistcheck.InputError as error:
        error.itself = error
gc.collect()"""
    subprocess.run([sys.executable, "-c", script, build(tmp_path, source)], check=True)


def test_a_plain_module_is_called_by_position_and_keeps_its_state(tmp_path):
    module = hoistcheck.load(build(tmp_path, PLAIN))
    assert module.functions == ("main", "add")
    half = np.array([1, -2], ml_dtypes.bfloat16)
    doubled, same = module.run([np.array([[100, 1]], np.uint8), half])
    np.testing.assert_array_equal(doubled, np.array([[-56, 2]], np.int8), strict=True)
    np.testing.assert_array_equal(same, half, strict=True)
    add = module.function("add")
    assert [add.run([2]), add.run({"input0": 3})] == [[2], {"output0": 5}]
    for call, message in (
        (lambda: add.run([-1]), r"failed: node 'counter' \(Add\): its input is negative \(FAILED"),
        (lambda: module.run([half]), r"was given a list of 1\. .* input0: int8\[\?, 2\]; input1"),
        (lambda: module.run(half), "was given one ndarray"),
        (lambda: module.function("sub"), "no function 'sub'. Choose from main, add"),
        (module.sequence, "is not a language model with a cache"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_a_module_from_torch_tells_what_it_can(tmp_path):
    module = hoistcheck.load(build(tmp_path, TORCH))
    assert [repr(info) for info in module.inputs[:2]] == ["input0: int64[?, 8]", "input1: unknown"]
    ids, half = np.arange(8)[None], np.ones(2, np.float16)
    np.testing.assert_equal(module.run([ids, np.ones(3, bool), half]), [ids * ids, -half])


def test_a_type_that_a_flag_narrowed_is_still_the_sources(tmp_path):
    ports = [PortInfo("ids", dtype="int64", shape=(2,))]
    source = f"""
    func.func @main(%x: tensor<2xi64>) -> tensor<2xi64>
        {reflected(build_interface(ports, ports))} {{
      %y = arith.addi %x, %x : tensor<2xi64>
      return %y : tensor<2xi64>
    }}"""
    module = hoistcheck.load(build(tmp_path, source, *CPU, "--iree-input-demote-i64-to-i32"))
    doubled = module.run({"ids": np.array([-3, 4])})["ids"]
    np.testing.assert_array_equal(doubled, np.array([-6, 8]), strict=True)
    with pytest.raises(InputError, match="values that int32 cannot hold"):
        module.run({"ids": np.array([1 << 40, 4])})


def test_parameters_come_from_archives(tmp_path):
    path, archive = build(tmp_path, PARAMETER_DIES), write_irpa(tmp_path / "w.irpa", {"w": WEIGHT})
    for given in (archive, [str(archive)], {"model": archive}, hoistcheck.ParameterFile(archive)):
        (result,) = hoistcheck.load(path, parameters=given).run([np.ones((64, 64), np.float32)])
        np.testing.assert_array_equal(result, WEIGHT)
    with pytest.raises(InputError, match="'model::w', and no archive was given"):
        hoistcheck.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "number of threads is 0"),
        ({"threads": 2, "driver": "local-sync"}, "has no threads to set"),
        ({"driver": "vulkan"}, "was compiled for local-sync or local-task, not vulkan"),
        ({"path": ROOT / "README.md"}, "is not a compiled IREE module"),
    ],
)
def test_what_cannot_be_loaded(named, options, message):
    with pytest.raises(InputError, match=message):
        hoistcheck.load(**{"path": named[1]} | options)


def test_run_calls_with_files_and_saves_by_name(named, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("half.npy", 0.25)
    np.savez("in.npz", **{name: FEED[name] for name in ("unused", "right", "left", "pixels")})
    words = "run", named[1], "--input", "in.npz", "--input", "half=half.npy"
    status, out, _ = command(capsys, *words, "-o", "out.npz", "--threads=2")
    assert (status, out.splitlines()[0]) == (0, "doubled: uint8[2, 3] 200 0 2 14 16 254")
    assert_right(dict(np.load("out.npz")), named[0])
    np.savez("misfit.npz", **FEED | {"left": np.zeros(2)})
    for more, message in (
        ((*words, "-o", "out.npy"), "has 3 results. Name a .npz file."),
        ((*words, "-o", "in.npz"), "in.npz is already an input"),
        (words[:4], "also needs half: float16[]."),
        ((*words[:3], "misfit.npz"), "node 'the Less'"),
    ):
        status, _, error = command(capsys, *more)
        assert (status, message in error, error.count("\n")) == (2, True, 1)


def test_loading_and_run_need_only_numpy_and_the_runtime(tmp_path):
    """Every other package is hidden, as on a device that does not have it."""
    path, archive = build(tmp_path, PARAMETER_DIES), write_irpa(tmp_path / "w.irpa", {"w": WEIGHT})
    np.save(tmp_path / "x.npy", np.ones((64, 64), np.float32))
    script = """
import sys

class Hidden:
    def find_spec(self, name, path, target=None):
        allowed = {*sys.stdlib_module_names, "hoistcheck", "iree", "numpy"}
        if name.partition(".")[0] not in allowed or name.startswith("iree.compiler"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Hidden())
import hoistcheck, numpy
from hoistcheck.cli import main

module, archive, x = sys.argv[1:]
print(hoistcheck.load(module, parameters=archive).run([numpy.load(x)])[0][0, 0])
sys.exit(main(["run", module, "--parameters", archive, "--input", x, "-o", x + ".npy"]))
"""
    words = [sys.executable, "-c", script, path, archive, tmp_path / "x.npy"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"{WEIGHT[0, 0]}.0\noutput0: float32[64, 64] {WEIGHT[0, 0]} ")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy.npy"), WEIGHT)


def test_the_five_lines_of_the_guide_and_the_tutorial(tmp_path, monkeypatch, capsys):
    net, sizes = Named(), (1, 32)
    x = net.embedded(*sizes, words=8000)
    for name in ("attention_mask", "token_type_ids"):
        net.port(name, "s64", *sizes)
    net.give("last_hidden_state", x, *sizes, WIDTH)
    monkeypatch.chdir(tmp_path)
    hoistcheck.compile(net.save(tmp_path), "minilm.vmfb")
    page = (ROOT / "docs" / "calling.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    assert len(list(filter(None, code.splitlines()))) <= 5
    assert code in (ROOT / "docs" / "tutorial.md").read_text()
    exec(code, {})
    assert capsys.readouterr().out == f"(1, 32, {WIDTH})\n"
