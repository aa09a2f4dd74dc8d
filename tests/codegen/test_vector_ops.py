"""Each float op that a kernel may do after a product, in each type, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.codegen.layers import Layers, stored
from tests.programs import HOST, command

pytestmark = pytest.mark.compiles

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
BINARY = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
}
UNARY = {
    "arith.negf": np.negative,
    "math.absf": np.abs,
    "math.ceil": np.ceil,
    "math.floor": np.floor,
    "math.roundeven": np.rint,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: x**-0.5,
    "math.exp": np.exp,
    "math.log": np.log,
    "math.erf": np.vectorize(math.erf),
    "math.tanh": np.tanh,
}
OTHER = 1.25
OPS = {f"arith.{verb} %a, %y": lambda x, f=f: f(x, OTHER) for verb, f in BINARY.items()}
OPS |= {f"{name} %a": function for name, function in UNARY.items()}


def with_each_op(layers, element):
    """Row n of the result is op n of the same row of the product, whose weight is the identity."""
    p = layers.program(f"in_{element}")
    identity = p.cast(stored(p, np.eye(20, dtype=np.int8)), "sitofp", "f32")
    x = p.matmul(p.argument((len(OPS), 20)), identity)
    x = x if element == "f32" else p.cast(x, "truncf", element)
    body = [f"%y = arith.constant {OTHER} : {element}", f"%kept0 = arith.negf %y : {element}"]
    for n, op in enumerate(OPS):
        body += [
            f"%op{n} = {op} : {element}",
            f"%n{n} = arith.constant {n} : i32",
            f"%is{n} = arith.cmpi eq, %b, %n{n} : i32",
            f"%kept{n + 1} = arith.select %is{n}, %op{n}, %kept{n} : {element}",
        ]
    widen = "bitcast %kept{0} : f32 to f32" if element == "f32" else "extf %kept{0} : {1} to f32"
    body.append(f"%r = arith.{widen.format(len(OPS), element)}")
    rows = stored(p, np.arange(len(OPS), dtype=np.int32))
    layers.add(p, p.generic("ij,i->ij", [x, rows], "f32", "\n".join(body)), [])


def test_every_op_compiles_in_a_kernel_and_is_right(tmp_path, capsys):
    layers = Layers()
    for element in TYPES:
        with_each_op(layers, element)
    run = layers.compile(tmp_path, widen="packed").runner()
    words = "compile", tmp_path / "layers.mlir", *HOST, "--compile-to=dispatch-creation"
    assert "flow.dispatch.workgroups" not in command(capsys, *words)[1]
    x = np.arange(1, 21) / 4
    for element, type_ in TYPES.items():
        actual = run(f"in_{element}", [np.tile(x, (len(OPS), 1)).astype(np.float32)])
        expected = np.array([function(x) for function in OPS.values()])
        np.testing.assert_allclose(actual, expected, rtol=4 * float(ml_dtypes.finfo(type_).eps))
