"""Constants that take space though no weight is widened by a structured op."""

import numpy as np
import pytest

import hoistcheck
from hoistcheck.ir import constants
from hoistcheck.toolchain.compiler import Compiler
from tests.programs import Program, against_stock, layers, measured

SIZE = 48
INDICES = "%i = linalg.index 0 : index\n%j = linalg.index 1 : index\n"
DISTANCE = (
    f"{INDICES}%d = arith.subi %i, %j : index\n%n = arith.index_cast %d : index to i32\n"
    "%r = arith.sitofp %n : i32 to f32"
)


def splat(p, number, *shape):
    return p.op(f"arith.constant dense<{number}> : $T", shape, "f32")


def distances(p):
    steps = p.generic("->ij", [], "f32", DISTANCE, sizes={"i": SIZE, "j": SIZE})
    return p.binary("mulf", steps, splat(p, 0.5, SIZE, SIZE))


def concat(p, *parts):
    names, types = (", ".join(getattr(each, key) for each in parts) for key in ("name", "type"))
    shape = SIZE, sum(each.shape[1] for each in parts)
    return p.op(f"tensor.concat dim(1) {names} : ({types}) -> $T", shape, "f32")


def tiled(p, row, times):
    repeated = p.generic("k->ijk", [row], "f32", "", sizes={"i": SIZE, "j": times})
    p.lines[-1] = p.lines[-1].replace("yield %r", "yield %a")
    return p.collapse(repeated, [[0], [1, 2]])


@pytest.mark.compiles
def test_tables_broadcasts_casts_and_reshaped_weights_take_no_space(tmp_path):
    p = Program()
    x = p.argument((SIZE, SIZE))
    body = f"{INDICES}%c = arith.cmpi ugt, %j, %i : index\n%r = arith.select %c, %a, %b : f32"
    ends = [splat(p, number, SIZE, SIZE) for number in (-10.0, 0.0)]
    narrow, shared = p.weight(SIZE, 40, name="cast"), p.weight(SIZE, 32, dtype=np.float32)
    flat = p.collapse(shared, [[0, 1]])
    expand = (
        f"tensor.expand_shape {flat.name} [[0, 1]] output_shape [32, {SIZE}] : {flat.type} into $T"
    )
    results = [
        p.binary("addf", x, p.generic("ij,ij->ij", ends, "f32", body)),
        p.matmul(x, distances(p)),
        concat(p, x, tiled(p, p.scale(64), 2)),
        concat(p, splat(p, 1.0, SIZE, 16), tiled(p, p.scale(80), 3), x),
        p.matmul(x, p.op(f"arith.sitofp {narrow.name} : {narrow.type} to $T", (SIZE, 40), "f32")),
        p.matmul(p.matmul(x, shared), p.op(expand, (32, SIZE), "f32")),
    ]
    model = p.save(tmp_path, *results)
    plan, ours, stock = against_stock(model)
    weights = SIZE * 40 + SIZE * 32 * 4 + 64 * 4 + 80 * 4
    assert (plan.weight_bytes, ours.load_bytes) == (weights, 0)
    assert ours.constants_bytes == pytest.approx(weights, abs=256)
    reasons = sorted(entry.decision.reason for entry in plan.placed)
    assert reasons == [*["cheap-table"] * 2, *["mostly-padding"] * 2, "widened"]
    predicted = hoistcheck.analyze(model)
    assert predicted.stock_bytes == pytest.approx(stock.constants_bytes, rel=0.01)
    (cast,) = (entry.candidate for entry in predicted.entries if entry.candidate.name == "cast")
    assert (cast.stock.placement, cast.stock.reason) == ("fold", "folded-early")


def test_what_is_costly_to_make_is_placed_as_by_stock(tmp_path):
    p = Program()
    sines = p.generic("ij->ij", [distances(p)], "f32", "%r = math.sin %a : f32")
    weight, empty = p.dequantized(p.weight(3, 3, 8, 8)), p.empty((8, 8, 8, 8), "f32")
    transform = (
        "iree_linalg_ext.winograd.filter_transform output_tile_size(6) kernel_size(3) "
        f"kernel_dimensions([0, 1]) ins({weight.name} : {weight.type}) "
        f"outs({empty.name} : $T) -> $T"
    )
    values = sines, p.op(transform, empty.shape, "f32")
    model = p.save(tmp_path, *(p.binary("addf", p.argument(v.shape), v) for v in values))
    read = [e for e in hoistcheck.analyze(model, as_is=True).entries if e.candidate.uses]
    assert [(e.decision.placement, e.decision.reason) for e in read] == [
        ("fold", "costly-to-make")
    ] * 2


@pytest.mark.parametrize(
    ("verb", "element", "expected"),
    [
        ("fptosi", "i8", {"integer"}),
        ("truncf", "f8E4M3FN", {"f8"}),
        ("truncf", "f16", {"f16"}),
        ("truncf", "bf16", {"bf16"}),
        ("extf", "f64", set()),
    ],
)
def test_the_types_to_which_a_call_rounds(tmp_path, verb, element, expected):
    p = Program()
    folded = p.cast(p.scale(32, 32), "fptosi", "i8")
    y = p.matmul(p.argument((4, 32)), p.dequantized(folded))
    plan = hoistcheck.analyze(p.save(tmp_path, p.cast(y, verb, element)), as_is=True)
    assert plan.analysis.precisions == expected


def test_a_checksum_alone_shares_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "fingerprint", lambda data: "data:collision")
    texts = []
    for name, seed in (("first", 0), ("second", 1), ("third", 0)):
        p = Program(name, seed)
        texts.append(p.text(p.matmul(p.argument((4, 32)), p.dequantized(p.weight(32, 32)))))
    model = tmp_path / "model.mlir"
    model.write_text("".join(texts))
    found = [entry.candidate for entry in hoistcheck.analyze(model, as_is=True).entries]
    assert [each.twin_of for each in found] == [None, None, found[0].id]
    assert [each.function for each in found] == ["first", "second", "third"]


@pytest.mark.compiles
def test_names_that_are_not_utf8(tmp_path):
    model = layers(tmp_path, "named", "in a file")
    text = model.read_text().replace('"named"', r'"couche_\E9"')
    model.write_text(text.replace('"in a file"', r'"mod\E8le.py":3:4').replace("@main", r'@"f\FF"'))
    plan = hoistcheck.compile(model, tmp_path / "model.vmfb").plan
    assert [e.candidate.name for e in plan.entries] == [r"couche_\xe9", r"mod\xe8le.py:3:4"]


@pytest.mark.compiles
def test_a_host_backend_that_cannot_fold_halves(tmp_path):
    p = Program()
    weight = p.weight(32, 32, dtype=np.float16)
    product = p.binary("mulf", p.argument((32, 32), "f16"), p.binary("mulf", weight, weight))
    flags = ["--iree-hal-local-host-device-backends=vmvx"]
    build = hoistcheck.compile(p.save(tmp_path, product), tmp_path / "model.vmfb", flags=flags)
    (decision,) = (entry.decision for entry in build.plan.entries)
    assert (decision.placement, decision.reason) == ("load", "unsupported-type")


@pytest.mark.compiles
def test_sub_byte_storage_is_kept(tmp_path):
    p = Program()
    q, scale = p.random.integers(-8, 8, (256, 256), np.int8), np.linspace(1, 2, 256, dtype="f4")
    weight, factors, empty = p.constant(q), p.constant(scale), p.empty(q.shape, "f32")
    maps = ", ".join(f"affine_map<(i, j) -> ({dims})>" for dims in ("i, j", "j", "i, j"))
    dequantize = (
        f"iree_linalg_ext.dequantize_affine <indexing_maps = [{maps}], quant_min = -8, "
        f"quant_max = 7> ins({weight.name}, {factors.name} : {weight.type}, {factors.type}) "
        f"outs({empty.name} : $T) -> $T"
    )
    model = p.save(tmp_path, p.matmul(p.argument((2, 256)), p.op(dequantize, q.shape, "f32")))
    flag = "iree-global-opt-enable-sub-byte-quantized-storage"
    if flag not in Compiler.find().options():
        pytest.skip("this release of IREE has no sub-byte storage")
    hoistcheck.compile(model, tmp_path / "model.vmfb", flags=[f"--{flag}"])
    x = np.eye(2, 256, dtype=np.float32)
    (found,) = measured(tmp_path / "model.vmfb", inputs=(hoistcheck.Input(x),))
    assert found.measurement.constants_bytes == q.size // 2 + scale.nbytes
    np.testing.assert_allclose(found.outputs[0], q[:2] * scale, rtol=1e-6)
