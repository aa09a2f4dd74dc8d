import subprocess
import sys

import numpy as np
import pytest
from pydantic import TypeAdapter

from hoistcheck.artifacts.module import read_module
from hoistcheck.runtime import trials
from hoistcheck.runtime.host import why_not_runnable
from hoistcheck.runtime.inputs import prepare_call
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from hoistcheck.runtime.options import Input, ParameterFile
from hoistcheck.runtime.records import Measurement
from hoistcheck.runtime.statistics import Verdict, latency_ratio
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.processes import Finished
from hoistcheck.support.workers import WorkerError
from tests.runtime.support import (
    CPU,
    FAULTS,
    NOT_ZIP,
    PARAMETER,
    PARAMETER_DIES,
    PARAMETER_STAYS,
    SCALED,
    TORCH,
    VMVX,
    WEIGHT,
    assert_rows_add_up,
    build,
    dense,
    quick,
    widened_at_load,
    write_gguf,
    write_irpa,
    write_safetensors,
)

pytestmark = pytest.mark.compiles

ONES = Input(np.ones((64, 64), np.float32))


def run(path, **options):
    (outcome,) = measure_side_by_side([Subject(path)], quick(**options), outputs=True)
    assert_rows_add_up(outcome.measurement)
    return outcome


def figures(outcome):
    m = outcome.measurement
    assert m.constants_bytes == m.embedded_bytes + m.parameter_bytes + m.load_bytes
    assert m.footprint_bytes == m.constants_bytes + m.scratch_bytes
    return m.embedded_bytes, m.parameter_bytes, m.load_bytes, m.scratch_bytes


@pytest.mark.parametrize("flags", [CPU, (*CPU, NOT_ZIP)], ids=["zip", "plain"])
def test_embedded_constants_are_mapped(tmp_path, flags):
    outcome = run(build(tmp_path, SCALED, *flags), inputs=[ONES])
    assert figures(outcome) == (16384, 0, 0, 16384)
    np.testing.assert_equal(outcome.outputs, (WEIGHT,))


@pytest.mark.parametrize("driver", ["local-sync", "local-task"])
def test_counts_what_is_made_at_load(tmp_path, driver):
    outcome = run(build(tmp_path, widened_at_load(dense(WEIGHT))), driver=driver)
    assert figures(outcome) == (4096, 0, 16384, 16384)
    assert outcome.measurement.driver == driver


def write_bf16_gguf(path, arrays):
    """The runtime's own parser refuses this type."""
    return write_gguf(path, arrays, 30, (1, 2))


@pytest.mark.parametrize("write", [write_irpa, write_safetensors, write_bf16_gguf])
@pytest.mark.parametrize("source", [PARAMETER_DIES, PARAMETER_STAYS], ids=["dies", "stays"])
def test_a_parameter_counts_once_whether_mapped_or_read(tmp_path, source, write):
    archive = write(tmp_path / "weights", {"unused": WEIGHT[:3], "w": WEIGHT})
    files = [ParameterFile(archive, "model")]
    outcome = run(build(tmp_path, source), function="main", parameters=files, inputs=[ONES])
    assert figures(outcome) == (0, 4096, 16384, 16384)
    assert outcome.measurement.archives[0].used_bytes == 4096
    np.testing.assert_equal(outcome.outputs, (WEIGHT,))


def test_a_splat_parameter_counts_once(tmp_path):
    archive = write_irpa(tmp_path / "a.irpa", {}, [("unused", 64), ("w", 4096)])
    outcome = run(
        build(tmp_path, PARAMETER_STAYS), function="main", parameters=[ParameterFile(archive)]
    )
    assert figures(outcome) == (0, 4096, 16384, 16384)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(dense(WEIGHT), (4096, 0, 0)), (PARAMETER, (0, 4096, 0))],
    ids=["embedded", "parameter"],
)
def test_a_variables_initial_value_counts_once(tmp_path, value, expected):
    source = f"""
    util.global private mutable @sum = {value} : tensor<64x64xi8>
    func.func @main(%x: tensor<64x64xi8>) -> tensor<64x64xi8> {{
      %old = util.global.load @sum : tensor<64x64xi8>
      %new = arith.addi %old, %x : tensor<64x64xi8>
      util.global.store %new, @sum : tensor<64x64xi8>
      return %new : tensor<64x64xi8>
    }}"""
    files = [ParameterFile(write_irpa(tmp_path / "a.irpa", {"w": WEIGHT}))]
    outcome = run(
        build(tmp_path, source, *VMVX), parameters=files, inputs=[Input(np.ones((64, 64)))]
    )
    assert figures(outcome)[:3] == expected
    np.testing.assert_equal(outcome.outputs, (WEIGHT + np.int8(1),))


def test_a_peak_during_load_is_not_scratch(tmp_path):
    source = """
    util.global private @kept : tensor<64xf32>
    util.initializer {
      %one = arith.constant 1.0 : f32
      %seen = util.optimization_barrier %one : f32
      %big = flow.tensor.splat %seen : tensor<8388608xf32>
      %held = util.optimization_barrier %big : tensor<8388608xf32>
      %part = tensor.extract_slice %held[0] [64] [1] : tensor<8388608xf32> to tensor<64xf32>
      %kept = arith.addf %part, %part : tensor<64xf32>
      util.global.store %kept, @kept : tensor<64xf32>
      util.return
    }
    func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
      %kept = util.global.load @kept : tensor<64xf32>
      %y = arith.mulf %x, %kept : tensor<64xf32>
      return %y : tensor<64xf32>
    }"""
    outcome = run(build(tmp_path, source))
    assert figures(outcome) == (0, 0, 256, 256)
    if sys.platform == "linux":
        rss = outcome.measurement.rss
        assert rss.load_peak_bytes == pytest.approx(32 << 20, abs=2 << 20)
        assert rss.anonymous_bytes < 2 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="RSS comes from /proc")
def test_rss_tells_mapped_from_anonymous(tmp_path):
    source = PARAMETER_STAYS.replace("64x64", "2048x2048")
    archive = write_irpa(tmp_path / "a.irpa", {"w": np.ones(4 << 20, np.int8)})
    m = run(
        build(tmp_path, source), function="main", parameters=[ParameterFile(archive)]
    ).measurement
    assert m.rss.mapped_bytes == pytest.approx(m.parameter_bytes, abs=2 << 20)
    assert m.load_bytes <= m.rss.anonymous_bytes <= m.load_bytes + m.scratch_bytes + (2 << 20)
    assert m.rss.peak_bytes == pytest.approx(m.footprint_bytes, abs=2 << 20)


def test_passes_every_kind_of_input(tmp_path):
    tensors = ["2xbf16", "3xf16", "4xi1", "2xui8", "2xsi16", "i64", "0xf32", "2xcomplex<f32>"]
    tensors += ["2xf8E4M3FN", "2xf8E5M2", "2xf8E4M3FNUZ", "2xf8E5M2FNUZ", "?x2xindex"]
    types = [f"tensor<{name}>" for name in tensors] + ["i32", "i64", "f32", "index", "i1"]
    names = [f"%a{index}" for index in range(len(types))]
    source = f"""
    func.func @main({", ".join(map("{}: {}".format, names, types))}) -> ({", ".join(types)}) {{
      return {", ".join(names)} : {", ".join(types)}
    }}"""
    path = build(tmp_path, source)
    passed = prepare_call(read_module(path), quick()).arrays
    returned = run(path).outputs
    assert [array.tolist() for array in returned] == [array.tolist() for array in passed]
    assert [array.dtype.name for array in returned[:5]] == [
        "bfloat16",
        "float16",
        "bool",
        "uint8",
        "int16",
    ]


@pytest.mark.parametrize("function", [None, "forward$async"])
def test_runs_a_torch_module(tmp_path, function):
    ids = np.arange(24).reshape(3, 8)
    inputs = [Input(ids), Input(np.array([1.5, -2]), "2")]
    outcome = run(build(tmp_path, TORCH), function=function, inputs=inputs)
    np.testing.assert_equal(outcome.outputs, (ids * ids, [-1.5, 2]))
    assert outcome.measurement.inputs[0] == "3x8xi64"


def test_runs_a_module_that_is_only_asynchronous(tmp_path):
    path = build(tmp_path, SCALED, *VMVX, "--iree-execution-model=async-external")
    outcome = run(path, inputs=[ONES], driver="local-task")
    np.testing.assert_equal(outcome.outputs, (WEIGHT,))


def test_results_that_share_a_buffer_keep_their_offsets(tmp_path):
    source = """
    !t = tensor<64x64xf32>
    func.func @main(%x: !t) -> (!t, !t, tensor<64xf32>) {
      %a = arith.addf %x, %x : !t
      %b = arith.negf %x : !t
      %row = tensor.extract_slice %x[5, 0] [1, 64] [1, 1] : !t to tensor<64xf32>
      return %a, %b, %row : !t, !t, tensor<64xf32>
    }"""
    x = WEIGHT.astype(np.float32)
    outcome = run(build(tmp_path, source, *VMVX), inputs=[Input(x)])
    np.testing.assert_equal(outcome.outputs, (x + x, -x, x[5]))


def test_runs_a_module_that_needs_two_devices(tmp_path):
    source = """
    !t = tensor<64x64xf32>
    func.func @main(%x: !t) -> !t {
      %a = arith.addf %x, %x : !t
      %b = flow.tensor.transfer %a : !t to #hal.device.promise<@b>
      %c = arith.mulf %b, %b : !t
      %d = flow.tensor.transfer %c : !t to #hal.device.promise<@a>
      return %d : !t
    }"""
    devices = [f"--iree-hal-target-device={name}" for name in ("a=local[0]", "b=local[1]")]
    outcome = run(build(tmp_path, source, *devices, VMVX[1]), inputs=[ONES], driver="local-task")
    np.testing.assert_equal(outcome.outputs, (4 * ONES.source,))
    assert outcome.measurement.scratch_bytes == 2 * 16384
    assert "several devices" in outcome.measurement.notes[-1]


def test_runs_on_vulkan(tmp_path):
    path = build(tmp_path, SCALED, "--iree-hal-target-device=vulkan")
    if obstacle := why_not_runnable(read_module(path)):
        pytest.skip(obstacle)
    outcome = run(path, inputs=[ONES])
    np.testing.assert_equal(outcome.outputs, (WEIGHT,))
    assert outcome.measurement.driver == "vulkan"
    assert outcome.measurement.scratch_bytes is None


def test_modules_take_turns_with_their_own_parameters(tmp_path, monkeypatch):
    order, ask = [], trials._ask
    monkeypatch.setattr(trials, "_ask", lambda job, t: order.append(job.path) or ask(job, t))
    a, b = build(tmp_path, SCALED, name="a"), build(tmp_path, PARAMETER_DIES, name="b")
    own = [ParameterFile(write_irpa(tmp_path / "b.irpa", {"w": WEIGHT}))]
    first, second = measure_side_by_side(
        [Subject(a), Subject(b, own)], quick(rounds=2, sample_seconds=0.01), outputs=True
    )
    assert order == [str(a), str(b), str(b), str(a)]
    np.testing.assert_equal(first.outputs, second.outputs)
    assert latency_ratio(first.measurement, second.measurement).verdict is Verdict.UNKNOWN
    adapter = TypeAdapter(Measurement)
    assert len(second.measurement.samples) == 2
    assert adapter.validate_json(adapter.dump_json(second.measurement)) == second.measurement


def test_archives_must_hold_what_the_module_reads(tmp_path):
    path = build(tmp_path, PARAMETER_DIES)
    short = write_irpa(tmp_path / "short.irpa", {"w": WEIGHT[:1]})
    for files, message in (
        ([], "'model::w', and no archive was given. Add `--parameters model=FILE`"),
        ([ParameterFile(short, "other")], "none of the archives has it"),
        ([ParameterFile(short)], "reads 4,096 bytes of the parameter 'model::w', which has 64"),
    ):
        with pytest.raises(InputError, match=message):
            run(path, parameters=files)


def test_a_module_without_a_device_gives_its_static_figures(tmp_path):
    path = build(tmp_path, PARAMETER_DIES, "--iree-hal-target-device=cuda")
    outcome = run(path, driver="cuda://9999")
    m = outcome.measurement
    assert (m.embedded_bytes, m.parameter_bytes) == (0, 4096)
    assert {m.load_bytes, m.constants_bytes, m.latency_seconds, outcome.outputs} == {None}
    assert "there is no cuda://9999 device" in m.notes[0]


@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [
        ("spins", 1, r"was still [a-z ]+ after 1 s\. .* raise --timeout"),
        ("fails", 60, "failed while calling fails: x must be zero"),
        ("crashes", 60, "failed while calling crashes: the runtime was killed by SIG(SEGV|BUS)"),
    ],
)
def test_a_fault_is_reported(tmp_path, function, timeout, message):
    with pytest.raises(ToolError, match=message):
        run(build(tmp_path, FAULTS), function=function, timeout=timeout)


def test_the_others_can_go_on_after_a_fault(tmp_path):
    source = FAULTS[FAULTS.index("func.func @fails") : FAULTS.index("func.func @crashes")]
    bad = Subject(
        build(tmp_path, source.replace("@fails", "@main"), *VMVX, name="bad"), label="trial 7"
    )
    good = Subject(build(tmp_path, SCALED))
    failed, fine = (
        o.measurement for o in measure_side_by_side([bad, good], quick(), keep_going=True)
    )
    assert failed.failure.startswith("trial 7 failed while calling main")
    assert (fine.failure, fine.footprint_bytes) == (None, 32768)
    assert latency_ratio(failed, fine) is None


def test_only_the_worker_imports_the_runtime():
    script = """
import sys, hoistcheck.runtime.records, hoistcheck.cli.measure, hoistcheck.support.processes
assert "numpy" not in sys.modules
import hoistcheck.runtime.measuring, hoistcheck.verify.outputs
assert not [name for name in sys.modules if name.startswith(("iree", "ml_dtypes"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_hang_is_told_by_its_stage():
    error = WorkerError(Finished(-9, b"", b"", timed_out=True), ["loading", "calling"], None)
    assert trials._explain("m", "spins", error, 3).startswith("m was still calling spins after 3 s")
