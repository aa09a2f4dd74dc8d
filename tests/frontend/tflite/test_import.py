"""A .tflite file through the commands: names, sizes, signatures, control flow and refusals."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

import hoistcheck
from hoistcheck.frontend import tflite
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.source import open_source
from hoistcheck.support.errors import InputError
from tests.frontend.tflite.models import Model, assert_close, under_iree, under_litert
from tests.programs import command, policy_file

NARROW = {"float16": 2, "weight_only": 1, "dynamic_range": 1}
"""The bytes of a weight's element."""


def one_layer(folder, form="int8"):
    model = Model()
    graph = model.graph(form)
    graph.output(graph.dense(graph.input(-1, 64, name="x"), (64, 64), "layer"))
    return model, model.save(folder / "model.tflite")


def opened(path, **dims):
    return open_source(path, OnnxOptions(dims), path.parent)


@pytest.mark.compiles
def test_a_report_shows_what_stock_widens_by_name_and_verifies_against_litert(tmp_path, capsys):
    model = Model()
    graph = model.graph()
    x = graph.input(-1, 64)
    for graph.form in NARROW:
        x = graph.dense(x, (64, 64), f"{graph.form};é")
    graph.output(x)
    path = model.save(tmp_path / "model.tflite")
    quick = "--rounds=1", "--sample-time=0"
    status, output, error = command(capsys, "report", path, "--reference", "--json", *quick)
    assert (status, "batch is dynamic, so compiling for 1" in error) == (0, True)
    stock, compact = json.loads(output)["builds"]
    for form, size in NARROW.items():
        wide, narrow = (
            next(row["memory_bytes"] for row in build["rows"] if row["name"] == f"{form};é/kernel")
            for build in (stock, compact)
        )
        assert wide >= 64 * 64 * 4
        assert 64 * 64 * size <= narrow <= 64 * 64 * size + 64 * 4
    (agreement,) = (each for each in compact["outputs"] if each["reference"] == "LiteRT")
    assert 0 < agreement["error"] < 0.03


@pytest.mark.compiles
def test_an_override_finds_a_weight_by_its_name(tmp_path):
    _, path = one_layer(tmp_path, "float16")
    policy = policy_file(tmp_path, '[[override]]\nname = "layer/kernel"\nplacement = "fold"')
    placements = {
        entry.candidate.name: entry.decision.placement.value
        for entry in hoistcheck.analyze(path, policy).entries
    }
    assert placements["layer/kernel"] == "fold"


@pytest.mark.compiles
def test_signatures_become_functions_with_the_sizes_that_dim_gives(tmp_path):
    model = Model()
    first, second = model.graph("int8"), model.graph()
    # Keras flattens a dynamic batch with a shape that it computes.
    image = first.input(-1, 4, 4)
    shape = first.op("SHAPE", [image], first.tensor("int32", [3]), "Shape", outType=2)
    bounds = [first.constant([bound]) for bound in (0, 1, 1)]
    batch = first.tensor("int32")
    first.op("STRIDED_SLICE", [shape, *bounds], batch, "StridedSlice", shrinkAxisMask=1)
    flat = first.op("PACK", [batch, first.constant(16)], first.like(batch), "Pack", valuesCount=2)
    first.output(first.dense(first.op("RESHAPE", [image, flat]), (8, 16)))
    first.signature("encode", {"image": image}, {"code": first.table.outputs[0]})
    a, b = second.input(-1, -1), second.input(-1, 1)
    second.output(second.op("SUB", [a, b]), second.op("NEG", [b]))
    second.signature("decode", {"a": b, "z": a}, dict(zip("yx", second.table.outputs, strict=True)))
    path = model.save(tmp_path / "model.tflite")

    options = OnnxOptions({"batch": 3, "z.1": 5})
    module = hoistcheck.compile(path, tmp_path / "model.vmfb", onnx=options).output

    random = np.random.default_rng(0)
    pixels = random.integers(-128, 128, (3, 4, 4), np.int8)
    expected = Interpreter(str(path)).get_signature_runner("encode")(image=pixels)["code"]
    assert_close(under_iree(module, [pixels], function="encode")[0][0], expected)
    inputs = [random.random(shape, np.float32) for shape in ((3, 5), (3, 1))]
    source = opened(path, batch=3)
    for outputs in (
        under_iree(module, inputs, function="decode")[0],
        source.frontend.run_reference(source, inputs, "decode"),
    ):
        assert_close(outputs[0], inputs[0] - inputs[1])
        assert_close(outputs[1], -inputs[1])


@pytest.mark.compiles
def test_control_flow_and_variables(tmp_path):
    model = Model()
    main, more, step, negate, square, start = (model.graph() for _ in range(6))
    for graph, kind in ((negate, "NEG"), (square, "SQUARE")):
        graph.output(graph.op(kind, [graph.input(4)]))
    count, _ = more.input(dtype="int32"), more.input(4)
    more.output(more.op("LESS", [count, more.constant(3)], more.tensor("bool")))
    step.output(step.op("ADD", [step.input(dtype="int32"), step.constant(1)], step.tensor("int32")))
    step.output(step.op("MUL", [step.input(4), step.floats([1, 2, 3, 4])]))

    def handle(graph):
        return graph.op("VAR_HANDLE", [], graph.tensor("resource"), "VarHandle", sharedName="sum")

    start.op("ASSIGN_VARIABLE", [handle(start), start.floats([5, 6, 7, 8])], [])
    main.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.index)
    x, flag, total = main.input(4), main.input(1, dtype="bool"), handle(main)
    branches = {"thenSubgraphIndex": negate.index, "elseSubgraphIndex": square.index}
    x = main.op("IF", [flag, x], None, "If", **branches)
    loop = {"condSubgraphIndex": more.index, "bodySubgraphIndex": step.index}
    results = [main.tensor("int32"), main.activation()]
    _, x = main.op("WHILE", [main.constant(0), x], results, "While", **loop)
    composite = {"name": "negate", "decompositionSubgraphIndex": negate.index}
    composite["compositeAttributes"] = list(flexbuffers.Dumps({}))
    x = main.op("STABLEHLO_COMPOSITE", [x], None, "StableHLOComposite", **composite)
    x = main.op("ADD", [x, main.op("READ_VARIABLE", [total], main.activation([4]))])
    main.op("ASSIGN_VARIABLE", [total, x], [])
    main.output(x)
    path = model.save(tmp_path / "model.tflite")

    module = hoistcheck.compile(path, tmp_path / "model.vmfb").output

    calls = [[np.arange(4, dtype=np.float32), np.array([flag])] for flag in (True, False)]
    for ours, theirs in zip(under_iree(module, *calls), under_litert(path, *calls), strict=True):
        assert_close(ours[0], theirs[0])


def test_a_bias_with_its_filters_quantized_axis_is_read(tmp_path):
    model, path = one_layer(tmp_path)
    clean = opened(path).path.read_bytes()
    bias = next(each for each in model.root.subgraphs[0].tensors if each.name == "layer/bias")
    bias.quantization.quantizedDimension = 3
    assert opened(model.save(path)).path.read_bytes() == clean


def test_one_error_names_every_custom_operator_and_sparse_tensor(tmp_path):
    model, path = one_layer(tmp_path)
    graph = model.graph()
    for name in ("FlexErf", "FlexRoll", "Mine"):
        graph.op("CUSTOM", [graph.input(4)], custom=name)
    graph.table.tensors[graph.constant([1], name="words")].type = schema.TensorType.STRING
    with pytest.raises(InputError, match=r"FlexErf, FlexRoll\..*: Mine\..*type string: 'words'"):
        opened(model.save(path))


def test_one_error_names_every_builtin_operator_that_cannot_be_compiled(tmp_path):
    model = Model()
    graph = model.graph()
    x = graph.input(4, 4)
    for name in ("first", "second"):
        x = graph.op("SVDF", [x], graph.activation(name=name))
    graph.output(x)
    graph.output(graph.op("ADD", [graph.input(3), graph.input(4)], graph.activation(name="sum")))
    with pytest.raises(InputError) as raised:
        opened(model.save(tmp_path / "model.tflite"))
    assert str(raised.value).splitlines()[1:] == [
        "  SVDF, at 'first' and 1 more",
        "  ADD (3 must equal 4), at 'sum'",
    ]


@pytest.mark.parametrize("kept", [0.01, 0.1, 0.5, 0.99])
def test_a_cut_off_file(tmp_path, kept):
    _, path = one_layer(tmp_path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=r"model\.tflite is a TFLite file that is cut off"):
        opened(path)


def test_an_unknown_dimension(tmp_path):
    _, path = one_layer(tmp_path)
    with pytest.raises(InputError, match=r"no dimension 'x\.1'\. Its inputs have 'batch', 'x\.0'"):
        opened(path, **{"x.1": 2})


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(tflite, "_PACKAGES", ("not_installed",))
    with pytest.raises(InputError, match=r"hoistcheck\[tflite\].*`pip install ai-edge-litert`"):
        opened(one_layer(tmp_path)[1])


@pytest.mark.compiles
def test_a_length_that_the_file_does_not_know_stays_dynamic(tmp_path):
    model = Model()
    graph = model.graph()
    rows = graph.op("RESHAPE", [graph.input(-1, -1, name="sound"), graph.constant([-1, 8])])
    graph.output(graph.dense(rows, (4, 8)))
    built = hoistcheck.compile(model.save(tmp_path / "model.tflite"), tmp_path / "model.vmfb")
    assert built.verification.error < 1e-5 and "in 2 calls" in built.verification.summary
    module = hoistcheck.load(built.output)
    assert module.inputs[0].sizes == (1, "sound.1")
    assert module.run([np.ones((1, 40), np.float32)])[0].shape == (5, 4)
