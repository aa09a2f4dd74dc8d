import onnx
import pytest

from hoistcheck.cli import main
from tests.frontend.onnx.families import activation, parameters
from tests.frontend.onnx.support import Net


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(net, *flags):
        status = main(["prepare", net.save(tmp_path).name, "-o", "out.onnx", *flags])
        return status, *capsys.readouterr()

    return run


def two_pairs():
    net = Net()
    value = net.input("f32", (2, 8), ("batch", 8))
    for scale, zero in ((0.02, 128), (0.031, 60)):
        grid = net.const(scale, "f32"), net.const(zero, "u8")
        value = net.dq(net.q(value, *grid), *grid)
    for node, name in zip(net.nodes, ("q1", "dq1", "q2\x1b[31m", "dq2"), strict=True):
        node.name = name
    net.output(value, "f32", ("batch", 8))
    return net


def stale():
    net = Net()
    net.output(net.dq(*activation(net, "s8", (2, 4))), "f32", (4, 2))
    return net


def test_it_says_when_nothing_changed(prepare):
    assert prepare(two_pairs()) == (0, "wrote out.onnx with no changes\n", "")
    assert len(onnx.load("out.onnx").graph.node) == 4


def test_it_lists_each_change(prepare):
    status, out, _ = prepare(two_pairs(), "--lossy", "--dim", "batch=2")
    assert (status, out.splitlines()) == (
        0,
        [
            "dims        batch: fixed at 2",
            r"double-qdq  q2\x1b[31m: dropped with dq1: lossy, now scale 0.0172549, zero point 108",
            "wrote out.onnx with 2 changes",
        ],
    )
    graph = onnx.load("out.onnx").graph
    assert [node.name for node in graph.node] == ["q1", "dq2"]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_a_stale_shape_is_a_warning(prepare):
    status, _, err = prepare(stale())
    assert status == 0
    assert err.startswith("warning: model.onnx: tensor 't4' is declared float[4, 2], but")


def test_strict_refuses_it_and_keeps_the_earlier_output(prepare, tmp_path):
    (tmp_path / "out.onnx").write_text("earlier")
    status, out, err = prepare(stale(), "--strict")
    assert (status, out) == (2, "")
    assert "declared float[4, 2], but DequantizeLinear gives float[2, 4]" in err
    assert (tmp_path / "out.onnx").read_text() == "earlier"


def test_a_flood_of_warnings_is_cut_short(prepare):
    net = Net()
    for _ in range(25):
        net.output(net.q(net.input("f32", (2,)), *parameters(net, "u8")), "u8", (3,))
    lines = prepare(net)[2].splitlines()
    assert (len(lines), lines[-1]) == (11, "warning: model.onnx: and 15 more warnings")
