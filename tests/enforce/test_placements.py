"""Each placement, as the runtime sees it."""

import numpy as np
import pytest

import hoistcheck
from hoistcheck import CheckError, InputError, ParameterFile
from hoistcheck.pipeline import planning
from hoistcheck.toolchain.compiler import Compiler
from tests.programs import (
    Program,
    against_stock,
    command,
    layers,
    measured,
    policy_file,
)
from tests.runtime.support import WEIGHT, write_gguf, write_safetensors

pytestmark = pytest.mark.compiles

NAMED = '[[override]]\nname = "w"\nwiden = "auto"'
"""A weight that the policy names does not fall back to stock's placement."""
THREE = """
[[override]]
name = "a"
placement = "fold"
[[override]]
name = "b"
placement = "load"
[[override]]
name = "c"
placement = "inline"
"""
TILING = ["--iree-opt-data-tiling"]


@pytest.mark.parametrize("size", [64, 640], ids=["small", "past the threshold"])
def test_three_alike_weights_take_three_placements(tmp_path, size):
    model = layers(tmp_path, "a", "b", "c", size=size)
    plan, ours, _ = against_stock(model, policy_file(tmp_path, THREE))
    wide, narrow = size * size * 4, size * size + size * 4
    assert [entry.decision.placement for entry in plan.entries] == ["fold", "load", "inline"]
    assert (ours.embedded_bytes, ours.load_bytes) == (wide + 2 * narrow, wide)


@pytest.mark.parametrize(
    ("policy", "embedded", "load"),
    [
        ("stock", 3456, 0),
        ("size-only", 3456, 0),
        ("compact", 1024, 0),
        ("small-file", 1024, 3456),
        ("unpacked", 3456, 0),
    ],
)
def test_built_in_policies_on_a_small_filter(tmp_path, policy, embedded, load):
    p = Program()
    model = p.save(tmp_path, p.conv(p.argument((1, 8, 8, 3)), p.dequantized(p.weight(3, 3, 3, 32))))
    hoistcheck.compile(model, tmp_path / "m.vmfb", policy)
    found = measured(tmp_path / "m.vmfb")[0].measurement
    assert (found.embedded_bytes, found.load_bytes) == (embedded, load)


def test_a_threshold_above_irees_folds_what_it_refuses(tmp_path):
    policy = policy_file(tmp_path, '[rules.size]\nthreshold = "2 MiB"', "size-only")
    _, ours, stock = against_stock(layers(tmp_path, size=640), policy)
    assert ours.embedded_bytes == 640 * 640 * 4 > stock.embedded_bytes


def test_small_file_stores_the_narrowest_form(tmp_path):
    p = Program()
    quantized = p.cast(p.weight(64, 64, dtype=np.float32), "fptosi", "i8")
    model = p.save(tmp_path, p.matmul(p.argument((4, 64)), p.dequantized(quantized)))
    _, ours, _ = against_stock(model, "small-file")
    assert (ours.embedded_bytes, ours.load_bytes) == (4096 + 256, 16384)


def test_a_sub_byte_result_can_fold(tmp_path):
    p = Program()
    nibbles = p.cast(p.weight(64, 64), "trunci", "i4")
    model = p.save(tmp_path, p.matmul(p.argument((4, 64)), p.dequantized(nibbles)))
    _, ours, _ = against_stock(model)
    assert (ours.embedded_bytes, ours.load_bytes) == (2048 + 256, 0)


def test_a_value_that_folds_into_its_own_source_passes_the_audit(tmp_path):
    p = Program()
    same = p.generic("i->i", [p.scale(1000)], "f32", "%r = math.absf %a : f32")
    model = p.save(tmp_path, p.binary("mulf", p.argument((1000,)), same))
    plan, ours, _ = against_stock(model)
    assert (plan.entries[0].decision.placement, ours.constants_bytes) == ("fold", 4032)


def test_a_summary_folds_while_its_weight_stays_inline(tmp_path):
    p = Program()
    wide = p.dequantized(p.weight(64, 128))
    sums = p.generic("ij->j", [wide], "f32", "%r = arith.addf %a, %out : f32")
    model = p.save(tmp_path, p.binary("addf", p.matmul(p.argument((4, 64)), wide), sums))
    _, ours, _ = against_stock(model)
    assert (ours.embedded_bytes, ours.load_bytes) == (8192 + 512 + 512, 0)


def test_a_class_token_is_not_stored_with_room_for_the_patches(tmp_path):
    p = Program()
    token, patches = p.weight(1, 1, 128, dtype=np.float32), p.argument((1, 63, 128))
    text = (
        f"tensor.concat dim(1) {token.name}, {patches.name} : ({token.type}, {patches.type}) -> $T"
    )
    plan, ours, stock = against_stock(
        p.save(tmp_path, p.op(text, (1, 64, 128), "f32")), tolerance=0
    )
    assert plan.entries[0].decision.reason == "mostly-padding"
    assert (ours.constants_bytes, stock.constants_bytes) == (512, 64 * 512)


@pytest.mark.parametrize(("policy", "load"), [("compact", 0), ("small-file", 16384)])
def test_entry_points_share_one_copy(tmp_path, policy, load):
    texts = []
    for name, rows in (("prefill", 8), ("decode", 1)):
        p = Program(name)
        texts.append(p.text(p.matmul(p.argument((rows, 64)), p.dequantized(p.weight(64, 64)))))
    model = tmp_path / "model.mlir"
    model.write_text("".join(texts))
    plan, ours, _ = against_stock(model, policy, function="decode")
    assert plan.entries[1].candidate.twin_of == plan.entries[0].candidate.id
    assert (ours.embedded_bytes, ours.load_bytes) == (4096 + 256, load)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_tied_embedding_is_stored_once(tmp_path, dtype):
    p = Program()
    table = p.weight(512, 64, dtype=dtype)
    wide = table if dtype is np.float32 else p.dequantized(table, axis=0)
    head = p.transpose(p.binary("mulf", wide, p.scale(64)))
    model = p.save(tmp_path, p.matmul(p.gather(wide, p.argument((4,), "i32")), head))
    plan, ours, stock = against_stock(model)
    assert ours.constants_bytes == plan.weight_bytes < stock.constants_bytes
    assert ours.scratch_bytes < 512 * 64


def need_early_tiling():
    if "iree-opt-experimental-early-data-tiling" not in Compiler.find().options():
        pytest.skip("this release of IREE has no flag for early data tiling")


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_data_tiling_keeps_its_kernel_and_one_copy(tmp_path, capsys, dtype):
    need_early_tiling()
    p = Program()
    weight = p.weight(128, 128, dtype=dtype)
    wide = weight if dtype is np.float32 else p.dequantized(weight)
    model = p.save(tmp_path, p.matmul(p.argument((16, 128)), wide))
    plan, ours, stock = against_stock(model, flags=TILING)
    assert ours.constants_bytes == plan.weight_bytes < stock.constants_bytes
    assert ours.scratch_bytes <= stock.scratch_bytes + (65536 if dtype is np.int8 else 0)
    _, text, warnings = command(capsys, "compile", model, *TILING, "--compile-to=flow")
    assert "linalg.mmt4d" in text
    assert "tensor<128x128x" not in text
    assert "--iree-opt-experimental-early-data-tiling is added" in warnings


def test_late_data_tiling_is_left_to_a_user_who_asks_for_it(tmp_path, caplog):
    need_early_tiling()
    p = Program()
    model = p.save(tmp_path, p.matmul(p.argument((16, 128)), p.weight(128, 128, dtype=np.float32)))
    flags = [*TILING, "--iree-opt-experimental-early-data-tiling=false"]
    _, ours, _ = against_stock(model, flags=flags)
    assert ours.load_bytes == 65536
    assert "65.5 kB of further copies at load" in caplog.text


@pytest.fixture
def parameterized(tmp_path):
    import iree.runtime

    p = Program()
    wide = p.dequantized(p.parameter("w", (64, 64)))
    index = iree.runtime.ParameterIndex()
    index.add_buffer("w", p.random.integers(-128, 128, (64, 64), np.int8))
    index.create_archive_file(str(tmp_path / "w.irpa"))
    return p.save(tmp_path, p.matmul(p.argument((4, 64)), wide)), tmp_path / "w.irpa"


@pytest.mark.parametrize(("policy", "load"), [("compact", 0), ("unpacked", 16384)])
def test_a_parameter_is_inline_or_loaded(parameterized, policy, load):
    model, archive = parameterized
    plan, ours, stock = against_stock(model, policy, parameters=[ParameterFile(archive, "model")])
    assert (ours.parameter_bytes, ours.load_bytes, stock.load_bytes) == (4096, load, 16384)
    assert plan.entries[0].decision.reason == ("reads-parameter" if load else "widened")


def test_a_parameter_folds_only_once_it_is_imported(parameterized, tmp_path):
    model, archive = parameterized
    policy = policy_file(tmp_path, '[[override]]\nname = "w"\nplacement = "fold"')
    with pytest.raises(InputError, match=r"wants w at fold, but it reads a parameter.*\"load\""):
        hoistcheck.compile(model, tmp_path / "m.vmfb", policy)
    flags = [f"--iree-parameter-import=model={archive}", "--iree-parameter-import-keys", "w"]
    _, ours, _ = against_stock(model, policy, flags)
    assert (ours.embedded_bytes, ours.parameter_bytes, ours.load_bytes) == (16384, 0, 0)


@pytest.mark.parametrize("write", [write_safetensors, write_gguf])
def test_other_archive_formats_are_mapped_or_imported(parameterized, tmp_path, write):
    model, archive = parameterized[0], tmp_path / f"w.{write.__name__.partition('_')[2]}"
    write(archive, {"w": WEIGHT})
    _, ours, _ = against_stock(model, parameters=[ParameterFile(archive, "model")])
    assert (ours.parameter_bytes, ours.load_bytes) == (4096, 0)
    flags = [
        f"--iree-parameter-import=model={archive}",
        "--iree-parameter-import-maximum-size=5000",
    ]
    (entry,) = hoistcheck.analyze(model, flags=flags).entries
    assert (entry.candidate.name, entry.candidate.stock.placement) == ("w", "fold")


def test_exported_parameters_follow_the_plan(tmp_path):
    model, archive = layers(tmp_path, "a", "b", "c"), tmp_path / "out.irpa"
    flags = [
        f"--iree-parameter-export=model={archive}",
        "--iree-parameter-export-minimum-size=1024",
    ]
    build = hoistcheck.compile(
        model, tmp_path / "m.vmfb", policy_file(tmp_path, THREE), flags=flags
    )
    exported = {each.name: each.bytes for each in build.stored if each.storage == "parameter"}
    assert exported == {"a": 16384, "b": 4096, "c": 4096}
    (ours,) = measured(tmp_path / "m.vmfb", parameters=[ParameterFile(archive, "model")])
    assert (ours.measurement.parameter_bytes, ours.measurement.load_bytes) == (24576, 16384)
    hoistcheck.compile(model, tmp_path / "stock.vmfb", "stock")
    expected = measured(tmp_path / "stock.vmfb")[0].outputs[0]
    np.testing.assert_allclose(ours.outputs[0], expected, atol=1e-5 * np.abs(expected).max())


def test_the_users_own_barrier_stays(tmp_path, capsys):
    p = Program()
    x = p.op(f"util.optimization_barrier {p.argument((4, 64)).name} : $T", (4, 64), "f32")
    model = p.save(tmp_path, p.matmul(x, p.dequantized(p.weight(64, 64))))
    _, text, _ = command(capsys, "compile", model, "--compile-to=dispatch-creation")
    assert text.count("util.optimization_barrier") == 1


@pytest.mark.parametrize(
    ("policy", "size", "problem"),
    [
        ("compact", 64, "should be inline, but it is stored in the module"),
        ("small-file", 64, "should be load, but it is stored in the module"),
        ("small-file", 640, "should be load, but no global holds it"),
        ("unpacked", 640, "should be fold, but no global holds it"),
    ],
)
def test_the_audit_catches_a_plan_that_was_not_carried_out(
    tmp_path, monkeypatch, policy, size, problem
):
    monkeypatch.setattr(planning, "carry_out", lambda *_: None)
    output = tmp_path / "m.vmfb"
    output.write_text("old")
    with pytest.raises(CheckError, match=problem):
        hoistcheck.compile(
            layers(tmp_path, size=size), output, policy_file(tmp_path, NAMED, policy)
        )
    assert output.read_text() == "old"


def test_the_audit_catches_a_copy_made_at_load(parameterized, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(planning, "carry_out", lambda *_: None)
    words = "--policy", policy_file(tmp_path, NAMED), "-o", tmp_path / "m.vmfb"
    status, _, error = command(capsys, "compile", parameterized[0], *words)
    assert status == 1
    assert "w (64x64xf32) should be inline, but it is made at load" in error


@pytest.mark.parametrize("rows", [1, 20])
def test_a_table_that_is_made_from_indices_alone_folds(tmp_path, rows):
    p = Program()
    body = (
        "%i = linalg.index 0 : index\n%j = linalg.index 1 : index\n%d = arith.subi %i, %j : index\n"
        "%n = arith.index_cast %d : index to i32\n%r = arith.sitofp %n : i32 to f32"
    )
    distances = p.generic("->ij", [], "f32", body, sizes={"i": 96, "j": 80})
    table = p.generic("ij->ij", [distances], "f32", "%r = math.sin %a : f32")
    plan, ours, _ = against_stock(p.save(tmp_path, p.matmul(p.argument((rows, 96)), table)))
    assert [entry.decision.placement for entry in plan.entries] == ["fold"]
    assert (ours.embedded_bytes, ours.load_bytes) == (96 * 80 * 4, 0)


@pytest.mark.parametrize(("rank", "rows"), [(4, 1), (24, 9)])
def test_a_weight_with_a_low_rank_adapter_stays_narrow(tmp_path, rank, rows):
    p = Program()
    down, up = (p.weight(*shape, dtype=np.float32) for shape in ((192, rank), (rank, 128)))
    adapter = p.binary("mulf", p.matmul(down, up), p.scale(128))
    weight = p.binary("addf", p.dequantized(p.weight(192, 128)), adapter)
    plan, ours, _ = against_stock(p.save(tmp_path, p.matmul(p.argument((rows, 192)), weight)))
    assert ours.constants_bytes == plan.weight_bytes
