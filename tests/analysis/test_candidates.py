import numpy as np
import pytest

import hoistcheck
from tests.programs import Program, against_stock, layers, measured

pytestmark = pytest.mark.compiles

ZERO = "--iree-opt-const-expr-max-size-increase-threshold=0"


def by_name(plan):
    """The last candidate of each weight, which is the one that a call reads."""
    return {entry.candidate.name: entry for entry in plan.entries}


def unpacked(p, packed):
    """Eight 4-bit fields from each i32."""
    body = """%i = linalg.index 2 : index
    %k = arith.index_cast %i : index to i32
    %c4 = arith.constant 4 : i32
    %c15 = arith.constant 15 : i32
    %s = arith.muli %k, %c4 : i32
    %h = arith.shrui %a, %s : i32
    %r = arith.andi %h, %c15 : i32"""
    return p.collapse(p.generic("ij->ijk", [packed], "i32", body, sizes={"k": 8}), [[0], [1, 2]])


def padded(p, value):
    zero = p.scalar(0.0, "f32").name
    region = f"{{\n^bb0(%i: index, %j: index):\ntensor.yield {zero} : f32\n}}"
    text = f"tensor.pad {value.name} low[0, 0] high[0, 2] {region} : {value.type} to $T"
    return p.op(text, (value.shape[0], value.shape[1] + 2), "f32")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """One weight of each kind, each multiplied by the input or added to it."""
    p = Program()
    x = p.argument((4, 64))

    def w(name, *shape, **options):
        return p.weight(*shape or (64, 64), name=name, **options)

    def raw(name, element, limit):
        return p.constant(p.random.integers(0, limit, (64, 64), np.uint8), name, element)

    one_op = "%f = arith.sitofp %a : i8 to f32\n%r = arith.mulf %f, %b : f32"
    look_up = (
        "%w = arith.extui %a : i8 to i32\n%i = arith.index_cast %w : i32 to index\n"
        f"%r = tensor.extract {p.scale(256).name}[%i] : tensor<256xf32>"
    )
    halves = w("nibbles", 32, 64)
    low, high = (
        p.binary(verb, halves, p.op(f"arith.constant dense<{number}> : $T", (64,), "i8"))
        for verb, number in (("andi", 15), ("shrui", 4))
    )
    concat = f"tensor.concat dim(0) {low.name}, {high.name} : ({low.type}, {high.type}) -> $T"
    weights = [
        p.dequantized(w("two ops")),
        p.generic("ij,j->ij", [w("one op"), p.scale(64)], "f32", one_op),
        padded(p, p.dequantized(w("padded", 64, 62))),
        p.binary("mulf", p.cast(w("f16", dtype=np.float16), "extf", "f32"), p.scale(64)),
        p.binary("mulf", p.cast(raw("fp8", "f8E4M3FN", 100), "extf", "f32"), p.scale(64)),
        p.dequantized(raw("i4", "i4", 16)),
        p.dequantized(unpacked(p, w("gptq", 64, 8, dtype=np.int32))),
        p.generic("ij->ij", [w("table")], "f32", look_up),
        p.cast(p.cast(p.dequantized(w("requantized")), "fptosi", "i8"), "sitofp", "f32"),
        p.binary("addf", w("merged", dtype=np.float32), w("merged too", dtype=np.float32)),
        p.matmul(w("low rank", 64, 8, dtype=np.float32), p.scale(8, 64)),
    ]
    sums = p.generic(
        "ij->i", [p.cast(w("row sums"), "sitofp", "f32")], "f32", "%r = arith.addf %a, %out : f32"
    )
    nibbles = p.op(concat, (64, 64), "i8")
    results = [p.matmul(x, weight) for weight in weights]
    results += [p.binary("mulf", x, sums), p.binary("addi", p.argument((64, 64), "i8"), nibbles)]
    path = p.save(tmp_path_factory.mktemp("zoo"), *results)
    return path, hoistcheck.analyze(path)


@pytest.mark.parametrize(
    ("name", "stock", "reason", "placement", "rule", "net_bytes"),
    [
        ("two ops", "fold", "hoisted", "inline", "bit-extension", 16384 - 4096 - 256),
        ("one op", "load", "hoisted-late", "inline", "bit-extension", 16384 - 4096 - 256),
        ("padded", "fold", "hoisted", "inline", "bit-extension", 16384 - 3968 - 248),
        ("f16", "fold", "hoisted", "inline", "bit-extension", 16384 - 8192 - 256),
        ("fp8", "load", "unsupported-type", "inline", "bit-extension", 16384),
        ("i4", "load", "unsupported-type", "inline", "bit-extension", 16384),
        ("gptq", "fold", "hoisted", "inline", "bit-extension", 16384 - 2048 - 256),
        ("table", "load", "hoisted-late", "inline", "bit-extension", 16384 - 4096 - 1024),
        ("nibbles", "fold", "hoisted", "inline", "bit-extension", 4096 - 2048),
        ("requantized", "load", "hoisted-late", "inline", "bit-extension", 16384 - 4096),
        ("row sums", "fold", "hoisted", "fold", "default", 256 - 4096),
        ("merged", "fold", "hoisted", "fold", "default", -16384),
        ("low rank", "fold", "hoisted", "fold", "default", 16384 - 4096),
    ],
)
def test_each_kind_of_chain(zoo, name, stock, reason, placement, rule, net_bytes):
    entry = by_name(zoo[1])[name]
    assert (entry.candidate.stock.placement, entry.candidate.stock.reason) == (stock, reason)
    assert (entry.decision.placement, entry.decision.rule) == (placement, rule)
    assert entry.candidate.net_bytes == net_bytes


def test_sub_byte_roots_count_as_packed(zoo):
    assert by_name(zoo[1])["i4"].candidate.source_bytes == 64 * 64 // 2 + 256


def test_the_cut_of_a_requantized_weight_still_folds(zoo):
    cut, head = (entry for entry in zoo[1].entries if entry.candidate.name == "requantized")
    assert (cut.candidate.result_type, cut.decision.placement) == ("64x64xi8", "fold")
    assert head.candidate.sources == (cut.candidate.id,)
    assert [step.type for step in head.candidate.chain if step.cut] == ["64x64xi8"]


def test_both_estimates_match_the_runtime(zoo):
    path, plan = zoo
    _, ours, stock = against_stock(path)
    assert stock.constants_bytes == pytest.approx(plan.stock_bytes, rel=0.01)
    assert ours.constants_bytes == pytest.approx(plan.planned_bytes, rel=0.01)
    assert ours.load_bytes == 0 < stock.load_bytes


@pytest.mark.parametrize(
    ("flag", "placement", "reason"),
    [
        (ZERO, "inline", "too-large"),
        ("--iree-opt-const-expr-hoisting=false", "inline", "hoisting-off"),
        ("--iree-opt-const-eval=false", "load", "const-eval-off"),
    ],
)
def test_stock_is_judged_under_the_users_flags(tmp_path, flag, placement, reason):
    model = layers(tmp_path)
    plan = hoistcheck.analyze(model, flags=[flag])
    stock = plan.entries[0].candidate.stock
    assert (stock.placement, stock.reason) == (placement, reason)
    hoistcheck.compile(model, tmp_path / "stock.vmfb", "stock", flags=[flag])
    assert measured(tmp_path / "stock.vmfb")[0].measurement.constants_bytes == plan.stock_bytes


def test_a_root_that_stays_alive_frees_nothing(tmp_path):
    p = Program()
    table = p.weight(64, 64, name="tied", dtype=np.float32)
    rows = p.gather(table, p.argument((4,), "i32"))
    head = p.transpose(p.binary("mulf", table, p.scale(64)))
    (entry,) = hoistcheck.analyze(p.save(tmp_path, p.matmul(rows, head))).entries
    assert not entry.candidate.sources_die
    assert entry.candidate.net_bytes == 16384 - 256
    assert (entry.decision.rule, entry.decision.reason) == ("duplicate", "source-stays-alive")


def test_a_result_of_dynamic_shape_is_refused(tmp_path):
    p = Program()
    weight, rows = p.weight(8, 8, dtype=np.float32), p.scalar(4, "index")
    text = f"tensor.extract_slice {weight.name}[0, 0] [{rows.name}, 8] [1, 1] : {weight.type} to $T"
    part = p.op(text, ("?", 8), "f32")
    path = p.save(tmp_path, p.op(f"arith.negf {part.name} : $T", part.shape, "f32"))
    (entry,) = hoistcheck.analyze(path, as_is=True).entries
    assert (entry.candidate.stock.reason, entry.decision.placement) == ("dynamic-shape", "inline")


def test_weights_keep_their_names(tmp_path):
    p = Program()
    x = p.argument((4, 16))
    data = p.random.integers(-9, 9, 256, np.int8).tobytes().hex()
    p.globals.append(f'util.global private @"fc.w" = dense<"0x{data}"> : tensor<16x16xi8>')
    for weight in (
        p.op('util.global.load @"fc.w" : $T', (16, 16), "i8"),
        p.parameter("blk.0.attn_q", (16, 16)),
        p.weight(16, 16, name="вес [red]"),
        p.weight(16, 16),
    ):
        x = p.matmul(x, p.dequantized(weight))
    path = p.save(tmp_path, x)
    lines = enumerate(path.read_text().splitlines(), 1)
    line = [n for n, text in lines if "dense<" in text and "16x16xi8" in text][-1]
    *named, unnamed = by_name(hoistcheck.analyze(path))
    assert named == ["fc.w", "blk.0.attn_q", "вес [red]"]
    assert unnamed.startswith(f"model.mlir:{line}:")


def test_an_id_survives_renumbering_and_unrelated_edits(tmp_path):
    def ids(extra_layers):
        p = Program()
        x = p.argument((4, 16))
        for _ in range(extra_layers):
            x = p.matmul(x, p.dequantized(p.weight(16, 16)))
        p.random = np.random.default_rng(7)
        for name in ("named", None):
            x = p.matmul(x, p.dequantized(p.weight(16, 16, name=name)))
        return [entry.candidate.id for entry in hoistcheck.analyze(p.save(tmp_path, x)).entries]

    before, after = ids(0), ids(2)
    assert after[2:] == before
    assert len(set(after)) == 4


DATA = f'dense<"0x{np.random.default_rng(0).integers(0, 99, 1024, np.uint8).tobytes().hex()}">'
DIALECTS = {
    "stablehlo": f"""
    func.func @main(%x: tensor<4x32xf32>) -> tensor<4x32xf32> {{
      %w = stablehlo.constant {DATA} : tensor<32x32xi8>
      %s = stablehlo.constant dense<0.5> : tensor<32x32xf32>
      %f = stablehlo.convert %w : (tensor<32x32xi8>) -> tensor<32x32xf32>
      %d = stablehlo.multiply %f, %s : tensor<32x32xf32>
      %y = stablehlo.dot %x, %d : (tensor<4x32xf32>, tensor<32x32xf32>) -> tensor<4x32xf32>
      return %y : tensor<4x32xf32>
    }}""",
    "tosa": f"""
    !w = tensor<1x32x32xf32>
    !x = tensor<1x4x32xf32>
    func.func @main(%x: !x) -> !x {{
      %w = "tosa.const"() <{{values = {DATA} : tensor<1x32x32xi8>}}> : () -> tensor<1x32x32xi8>
      %z = "tosa.const"() <{{values = dense<0.0> : tensor<1xf32>}}> : () -> tensor<1xf32>
      %f = "tosa.cast"(%w) : (tensor<1x32x32xi8>) -> !w
      %d = "tosa.abs"(%f) : (!w) -> !w
      %y = "tosa.matmul"(%x, %d, %z, %z) : (!x, !w, tensor<1xf32>, tensor<1xf32>) -> !x
      return %y : !x
    }}""",
    "torch": f"""
    !w = !torch.vtensor<[32,32],f32>
    !q = !torch.vtensor<[32,32],si8>
    !x = !torch.vtensor<[4,32],f32>
    func.func @main(%x: !x) -> !x {{
      %w = torch.vtensor.literal(dense_resource<fc.weight> : tensor<32x32xsi8>) : !q
      %s = torch.constant.float 0.5
      %d = torch.aten.mul.Scalar %w, %s : !q, !torch.float -> !w
      %y = torch.aten.mm %x, %d : !x, !w -> !x
      return %y : !x
    }}
    {{-# dialect_resources: {{ builtin: {{ fc.weight: "0x08000000{DATA[9:-2]}" }} }} #-}}""",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_input_dialect(tmp_path, dialect):
    path = tmp_path / "model.mlir"
    path.write_text(DIALECTS[dialect])
    plan, ours, stock = against_stock(path)
    assert ours.constants_bytes == 1024 < stock.constants_bytes
    name = plan.entries[-1].candidate.name
    assert name == "fc.weight" if dialect == "torch" else name.startswith("model.mlir:")
