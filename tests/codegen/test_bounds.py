"""No kernel leaves its buffers or divides by zero, whatever its dynamic sizes are."""

from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

from hoistcheck.codegen.driver import Driver
from tests.codegen import layers as make
from tests.codegen.bounds import check_bounds, in_child
from tests.codegen.layers import Layers, integer_product, stored, uniform
from tests.codegen.test_kernels import compiled

pytestmark = pytest.mark.compiles

SUM = "%r = arith.addi %out, %product : i32"


def zeros(p, shape, element, sizes):
    init = p.op(f"tensor.empty({', '.join(each.name for each in sizes)}) : $T", shape, element)
    zero = p.scalar("0.0" if element == "f32" else 0, element)
    return p.op(
        f"linalg.fill ins({zero.name} : {element}) outs({init.name} : $T) -> $T", shape, element
    )


def dynamic_batch_and_rows(layers, depth):
    p = layers.program(f"rows_{depth}")
    x, q = p.argument(("?", "?", depth), "i8"), uniform(p, depth, 19, dtype=np.int8)
    init = zeros(p, ("?", "?", 19), "i32", [p.size(x, 0), p.size(x, 1)])
    body = f"{integer_product('extui', 3)}\n{SUM}"
    result = p.generic("bmk,kn->bmn", [x, stored(p, q)], "i32", body, init=init)
    inputs = [uniform(p, *sizes, depth, dtype=np.uint8) for sizes in SIZES]
    layers.add(p, result, (([x], (x.astype(int) - 3) @ q) for x in inputs))


def dynamic_image(layers):
    """The image is padded, so a result exists even where it is empty."""
    p = layers.program("image")
    x, q = p.argument(("?", "?", 3), "i8"), uniform(p, 3, 3, 20, dtype=np.int8)
    whole = make.padded(p, x, [(0, 0), (1, 1), (0, 0)], 0)
    init = zeros(p, ("?", "?", 20), "i32", [p.size(x, 0), p.size(x, 1)])
    maps = "n, w + i, c", "i, c, f", "n, w, f"
    product = integer_product("extsi", 0)
    result = make.contract(p, "nwf|ic", maps, whole, stored(p, q), init.shape, "i32", product, init)
    calls = []
    for image in (uniform(p, *sizes, 3, dtype=np.int8) for sizes in SIZES):
        wide = np.pad(image.astype(int), [(0, 0), (1, 1), (0, 0)])
        calls.append(([image], sum(wide[:, i : i + image.shape[1]] @ q[i] for i in range(3))))
    layers.add(p, result, calls)


def dynamic_everything(layers):
    """Attention and a matmul between activations, which get kernels beside an integer weight."""
    p = layers.program("activations")
    x, keys, values = p.argument(("?", 4), "i8"), p.argument((8, "?")), p.argument(("?", 5))
    q = uniform(p, 4, 8, dtype=np.int8)
    init = zeros(p, ("?", 8), "i32", [p.size(x)])
    body = f"{integer_product('extsi', 0)}\n{SUM}"
    queries = p.generic("mk,kn->mn", [x, stored(p, q)], "i32", body, init=init)
    sizes = [p.size(x), p.size(keys, 1)]
    scores = p.matmul(p.cast(queries, "sitofp", "f32"), keys, zeros(p, ("?", "?"), "f32", sizes))
    init = p.op(f"tensor.empty({sizes[0].name}, {sizes[1].name}) : $T", scores.shape, "f32")
    result = p.matmul(p.softmax(scores, init=init), values)
    calls = []
    for rows, count in SIZES:
        given = [
            uniform(p, rows, 4, dtype=np.int8),
            uniform(p, 8, count) / 2**17,
            uniform(p, count, 5),
        ]
        powers = np.exp(given[0].astype(float) @ q @ given[1])
        calls.append((given, powers / powers.sum(1, keepdims=True) @ given[2]))
    layers.add(p, result, calls)


SIZES = [(0, 0), (0, 3), (3, 0), (1, 1), (2, 7), (3, 70)]


def test_an_integer_weight_with_dynamic_or_empty_inputs(tmp_path, monkeypatch):
    """A run that ends inside a word is read from a copy, which has three elements to spare."""
    check_bounds(monkeypatch, slack=3)
    layers = Layers()
    dynamic_batch_and_rows(layers, 8)
    dynamic_batch_and_rows(layers, 5)
    dynamic_image(layers)
    dynamic_everything(layers)
    built = layers.compile(tmp_path, widen="packed")
    assert "attention" in [kernel.kind for kernel in built.build.plan.kernels]
    assert [use.method for name in layers.calls for use in built.methods(name)] == ["packed"] * 4
    in_child(built.check_all)


def test_partial_tiles_panels_and_vectors(tmp_path, monkeypatch):
    check_bounds(monkeypatch)
    names = ["nibbles", "activations_transposed", "attention", "nchw_strided", "depthwise"]
    in_child(compiled(names, tmp_path, widen="packed").check_all)


def test_the_assertions_catch_a_kernel_that_reads_too_far(tmp_path, monkeypatch):
    check_bounds(monkeypatch)
    offsets = Driver.row_offsets
    monkeypatch.setattr(Driver, "row_offsets", lambda self, index: offsets(self, index + 1))
    built = compiled(["static_9"], tmp_path, widen="packed")
    with pytest.raises(BrokenProcessPool):
        in_child(built.check_all)
