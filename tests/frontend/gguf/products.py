"""A matmul for each of some formats, beside NumPy on the `gguf` package's values."""

import gguf
import numpy as np

import hoistcheck
from hoistcheck.frontend.gguf.reading import read_model
from hoistcheck.frontend.gguf.weights import Weights
from hoistcheck.lowering import control, products, saving, sizes
from hoistcheck.lowering.elements import F32
from hoistcheck.lowering.program import writing
from tests.codegen.layers import rounded
from tests.frontend.gguf import files

DEPTH = 512


def kernel_errors(kinds, policy, columns, folder):
    """Yields each format, its panels' size over its own, and its error over the largest result.

    One row streams the weight, and the others go through the stage.
    """
    model, shape = files.Tiny(), (columns, DEPTH)
    model.tensors = {kind: (files.random_tensor(kind, shape, kind), kind) for kind in kinds}
    weights = Weights(read_model(model.write(folder / "a.gguf"), "a.gguf"), folder)
    with writing() as program:
        port = control.Port(F32, (sizes.new_symbol("rows", is_input=True), DEPTH))
        with control.function("main", [port]) as function:
            function.results = [
                products.matmul(*function.arguments, weights.values(kind), right_transposed=True)
                for kind in kinds
            ]
    saving.save(program, folder / "a.mlirbc")
    plan = hoistcheck.compile(folder / "a.mlirbc", folder / "a.vmfb", policy).plan
    kernels = [each for each in plan.kernels if each.layout]
    assert [bool(each.rounds_in) for each in kernels] == [policy == "fast"] * len(kinds)
    x = 1 + np.random.default_rng(0).standard_normal((12, DEPTH), np.float32)
    module = hoistcheck.load(folder / "a.vmfb")
    results = map(np.vstack, zip(module.run([x[:1]]), module.run([x[1:]]), strict=True))
    for kind, kernel, found in zip(kinds, kernels, results, strict=True):
        data = model.tensors[kind][0]
        seen = rounded(x, kernel.rounds_in) if kernel.rounds_in else x.astype(float)
        expected = seen @ gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).T
        error = np.abs(found - expected).max() / np.abs(expected).max()
        yield kind, kernel.layout.bytes / data.nbytes, error
