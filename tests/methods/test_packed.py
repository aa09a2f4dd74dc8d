"""Which weights are packed, which are read in place, and what the module then keeps."""

import iree.runtime
import numpy as np
import pytest

import hoistcheck
from hoistcheck.policy.loading import policy_from_table
from tests.codegen import layers as make
from tests.codegen.layers import Layers, stored, uniform
from tests.programs import HOST, Program, layers, measured

pytestmark = pytest.mark.compiles


def tied(cases, name, weight):
    """An embedding that is also the output layer, with a last panel that is narrow."""
    p = cases.program(name)
    ids, w = p.argument((5,), "i32"), weight(p, 64, 203)
    rows = np.array([0, 63, 64, 191, 202], np.int32)
    result = p.matmul(p.gather(p.transpose(w.value), ids), w.value)
    cases.add(p, result, [([rows], w.array.T[rows].astype(float) @ w.array)])


def by_rows(p, depth, columns):
    w = make.i8_channels(p, columns, depth, axis=0)
    return make.Known(p.transpose(w.value), w.array.T)


def both_ways(cases, name):
    p = cases.program(name)
    x, w, inputs = p.argument((9, 48)), make.i8_channels(p, 48, 80), uniform(p, 9, 48)
    result = p.matmul(p.matmul(x, w.value), p.transpose(w.value))
    cases.add(p, result, [([inputs], inputs.astype(float) @ w.array @ w.array.T)])


def twice(cases, name):
    p = cases.program(name)
    x, w, inputs = p.argument((2, 80)), make.i8_channels(p, 80, 80), uniform(p, 2, 80)
    result = p.matmul(p.matmul(x, w.value), w.value)
    cases.add(p, result, [([inputs], inputs.astype(float) @ w.array @ w.array)])


def test_a_weight_with_several_uses_is_stored_once(tmp_path):
    cases = Layers()
    tied(cases, "tied_i8", by_rows)
    tied(cases, "tied_nibbles", make.sub_byte)
    both_ways(cases, "both_ways")
    twice(cases, "twice")
    built = cases.compile(tmp_path)
    for name in cases.calls:
        assert {(use.method, use.repacks) for use in built.methods(name)} == {
            ("packed", name != "both_ways")
        }
        built.check(name)
    assert any("reads it in another order" in use.detail for use in built.methods("both_ways"))
    assert all(each.name and each.storage == "embedded" for each in built.build.stored)
    assert sum(each.bytes for each in built.build.stored) <= 1.01 * built.build.plan.weight_bytes


def test_a_parameter_is_read_in_place_in_either_order(tmp_path):
    p, archive = Program(), iree.runtime.ParameterIndex()
    x, inputs = p.argument((1, 80)), uniform(p, 1, 80)
    first, second = uniform(p, 80, 50, dtype=np.int8), uniform(p, 37, 50, dtype=np.int8)
    scale = p.random.uniform(0.5, 1, 37).astype(np.float32)
    archive.add_buffer("first", first)
    archive.add_buffer("second", second)
    archive.create_archive_file(str(tmp_path / "weights.irpa"))
    x = p.matmul(x, p.cast(p.parameter("first", first.shape), "sitofp", "f32"))
    wide = p.cast(p.parameter("second", second.shape), "sitofp", "f32")
    model = p.save(
        tmp_path, p.matmul(x, p.transpose(p.binary("mulf", wide, stored(p, scale), [0])))
    )
    np.save(tmp_path / "x.npy", inputs)
    plan = hoistcheck.compile(model, tmp_path / "model.vmfb").plan
    uses = [use for entry in plan.entries for use in entry.decision.widening]
    assert [(use.method, use.repacks) for use in uses] == [("packed", False)] * 2
    (outcome,) = measured(
        tmp_path / "model.vmfb",
        inputs=[hoistcheck.Input(tmp_path / "x.npy")],
        parameters=[hoistcheck.ParameterFile(tmp_path / "weights.irpa", "model")],
    )
    np.testing.assert_allclose(
        outcome.outputs[0], inputs @ first.astype(float) @ second.T * scale, rtol=2e-5
    )
    assert outcome.measurement.load_bytes == 0
    assert outcome.measurement.scratch_bytes < first.size


def test_a_parameter_of_nibbles_gets_a_kernel_for_one_row(tmp_path):
    p, archive = Program(), iree.runtime.ParameterIndex()
    x, inputs, packed = p.argument((1, 128)), uniform(p, 1, 128), uniform(p, 40, 64, dtype=np.uint8)
    archive.add_buffer("w", packed)
    archive.create_archive_file(str(tmp_path / "weights.irpa"))
    body = "%m = arith.constant 15 : i8\n%s = arith.shrui %a, %b : i8\n%r = arith.andi %s, %m : i8"
    shifts = np.array([0, 4], np.uint8)
    codes = p.generic("nk,f->nkf", [p.parameter("w", packed.shape), stored(p, shifts)], "i8", body)
    wide = p.cast(p.collapse(codes, [[0], [1, 2]]), "uitofp", "f32")
    model = p.save(tmp_path, p.matmul(x, p.transpose(wide)))
    np.save(tmp_path / "x.npy", inputs)
    plan = hoistcheck.compile(model, tmp_path / "model.vmfb").plan
    assert [use.method for entry in plan.entries for use in entry.decision.widening] == ["packed"]
    (outcome,) = measured(
        tmp_path / "model.vmfb",
        inputs=[hoistcheck.Input(tmp_path / "x.npy")],
        parameters=[hoistcheck.ParameterFile(tmp_path / "weights.irpa", "model")],
    )
    weights = (packed[..., None] >> shifts & 15).reshape(40, 128)
    np.testing.assert_allclose(outcome.outputs[0], inputs.astype(float) @ weights.T, rtol=2e-6)


def test_two_modules_share_one_exported_archive(tmp_path):
    for rows in (1, 20):
        flag = f"--iree-parameter-export=model={tmp_path / f'{rows}.irpa'}"
        model = layers(tmp_path, "a", "b", rows=rows)
        build = hoistcheck.compile(model, tmp_path / f"{rows}.vmfb", flags=[flag])
        assert {(each.name, each.storage) for each in build.stored} == {
            ("a", "parameter"),
            ("b", "parameter"),
        }
    own, other = (
        measured(
            tmp_path / "20.vmfb", parameters=[hoistcheck.ParameterFile(tmp_path / name, "model")]
        )
        for name in ("20.irpa", "1.irpa")
    )
    assert np.abs(own[0].outputs[0]).max() > 0
    np.testing.assert_array_equal(own[0].outputs[0], other[0].outputs[0])


def test_a_target_with_no_kernels_says_so(tmp_path):
    flags = [
        *HOST[:2],
        "--iree-llvmcpu-target-triple=riscv64",
        "--iree-llvmcpu-target-cpu=generic-rv64",
    ]
    (entry,) = hoistcheck.analyze(layers(tmp_path), flags=flags).entries
    (use,) = entry.decision.widening
    reasons = {each.method: each.reason for each in use.passed_over}
    assert reasons["packed"] == "its kernels need AVX2, AVX-512 or AArch64"


def test_a_policy_sets_the_tile_of_any_weight(tmp_path):
    p = Program()
    x = p.matmul(p.argument((4, 64)), p.dequantized(p.weight(64, 64, name="narrow")))
    model = p.save(tmp_path, p.matmul(x, p.weight(64, 64, name="plain", dtype=np.float32)))
    table = {
        "version": 1,
        "extends": "compact",
        "tile": "3 X 1",
        "override": [{"name": "plain", "tile": "5x2"}],
    }
    document = hoistcheck.analyze(model, policy_from_table(table, "tiles")).to_json()
    assert [use["tile"] for use in document["candidates"][0]["decision"]["widening"]] == ["3x1"]
    assert [(each["name"], each["widening"][0]["tile"]) for each in document["direct"]] == [
        ("plain", "5x2")
    ]
    with pytest.raises(hoistcheck.InputError, match="a tile is 1 to 16 rows by 1 to 4 vectors"):
        policy_from_table(table | {"tile": "6x9"}, "tiles")


def test_a_chain_too_long_to_follow_gets_a_plan_without_panels(tmp_path):
    p = Program()
    value, other = p.cast(p.weight(8, 8), "sitofp", "f32"), p.weight(8, 8, dtype=np.float32)
    for _ in range(10_000):
        value = p.op(f"arith.addf {value.name}, {other.name} : $T", (8, 8), "f32")
    plan = hoistcheck.analyze(p.save(tmp_path, p.matmul(p.argument((2, 8)), value)))
    assert [widening.method for _, _, widening in plan.choices if widening.method == "packed"] == []
    assert plan.entries
