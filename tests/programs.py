"""Small MLIR programs, written from NumPy arrays, and the means to compile and run them."""

import itertools
import json
from dataclasses import dataclass

import numpy as np

import hoistcheck
from hoistcheck.cli import main
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from hoistcheck.toolchain.targets import Target, TargetKind
from tests.runtime.support import assert_rows_add_up, quick

HOST = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)
CPU = Target(TargetKind.CPU)
_ELEMENTS = {"int8": "i8", "uint8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
_ELEMENTS |= {"float16": "f16", "float32": "f32"}
_STOCK = {}
"""What stock IREE gave for each model, as several tests use the same one."""


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple | None
    element: str

    @property
    def type(self):
        if self.shape is None:
            return self.element
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}>"


class Program:
    """One function. Each method appends an op and returns its result."""

    def __init__(self, name="main", seed=0):
        self.name, self.random = name, np.random.default_rng(seed)
        self.globals, self.arguments, self.lines = [], [], []
        self._numbers = itertools.count()

    def op(self, text, shape, element):
        """Appends `text`, in which `$T` is the result's type."""
        value = Value(f"%v{next(self._numbers)}", None if shape is None else tuple(shape), element)
        self.lines.append(f"{value.name} = {text.replace('$T', value.type)}")
        return value

    def argument(self, shape, element="f32"):
        self.arguments.append(Value(f"%arg{len(self.arguments)}", tuple(shape), element))
        return self.arguments[-1]

    def constant(self, array, name=None, element=None):
        element = element or _ELEMENTS[array.dtype.name]
        location = f" loc({json.dumps(name, ensure_ascii=False)})" if name else ""
        data = f'dense<"0x{np.ascontiguousarray(array).tobytes().hex()}">'
        return self.op(f"arith.constant {data} : $T{location}", array.shape, element)

    def weight(self, *shape, name=None, dtype=np.int8):
        if np.issubdtype(dtype, np.floating):
            return self.constant(self.random.uniform(0.5, 1.5, shape).astype(dtype), name)
        limits = np.iinfo(dtype)
        return self.constant(self.random.integers(limits.min, limits.max, shape, dtype), name)

    def scale(self, *shape):
        return self.constant(self.random.uniform(0.005, 0.02, shape).astype(np.float32))

    def parameter(self, key, shape, element="i8"):
        value = Value("", shape, element)
        symbol = f"@p{len(self.globals)}"
        named = f'#flow.parameter.named<"model"::"{key}">'
        self.globals.append(f"util.global private {symbol} = {named} : {value.type}")
        return self.op(f"util.global.load {symbol} : $T", shape, element)

    def scalar(self, number, element):
        return self.op(f"arith.constant {number} : $T", None, element)

    def size(self, value, dim=0):
        number = self.scalar(dim, "index")
        return self.op(f"tensor.dim {value.name}, {number.name} : {value.type}", None, "index")

    def empty(self, shape, element, like=None):
        """A dynamic size is that of the first dimension of `like`."""
        sizes = self.size(like).name if "?" in shape else ""
        return self.op(f"tensor.empty({sizes}) : $T", shape, element)

    def filled(self, shape, element, like=None, number=0):
        scalar = self.scalar(float(number) if "f" in element else number, element)
        init = self.empty(shape, element, like)
        text = f"linalg.fill ins({scalar.name} : {element}) outs({init.name} : $T) -> $T"
        return self.op(text, shape, element)

    def generic(self, equation, inputs, element, body, *, sizes=None, init=None):
        """`equation` is as for einsum. `body` sees `%a`, `%b`, ... and `%out`, and defines `%r`."""
        given, output = equation.split("->")
        indexed = given.split(",") if inputs else []
        pairs = zip(indexed, inputs, strict=True)
        sizes = (sizes or {}) | {k: n for s, v in pairs for k, n in zip(s, v.shape, strict=True)}
        loops = list(dict.fromkeys(output + "".join(indexed)))
        shape = [sizes[loop] for loop in output]
        make = self.filled if len(loops) > len(output) else self.empty
        init = init or make(shape, element, next(iter(inputs), None))
        maps = (f"affine_map<({','.join(loops)}) -> ({','.join(s)})>" for s in (*indexed, output))
        kinds = ['"parallel"' if loop in output else '"reduction"' for loop in loops]
        names = ", ".join(value.name for value in inputs)
        ins = f"ins({names} : {', '.join(value.type for value in inputs)})" if inputs else ""
        arguments = [f"%{name}: {v.element}" for name, v in zip("abcd", inputs, strict=False)]
        return self.op(
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], "
            f"iterator_types = [{', '.join(kinds)}]}} {ins} outs({init.name} : $T) {{\n"
            f"^bb0({', '.join([*arguments, f'%out: {element}'])}):\n"
            f"{body}\nlinalg.yield %r : {element}\n}} -> $T",
            shape,
            element,
        )

    def cast(self, value, verb, element):
        loops = "ijklm"[: len(value.shape)]
        body = f"%r = arith.{verb} %a : {value.element} to {element}"
        return self.generic(f"{loops}->{loops}", [value], element, body)

    def binary(self, verb, left, right, along=None):
        """`along` has the dimensions of `left` that `right` spans. By default, the last."""
        loops = "ijklm"[: len(left.shape)]
        along = range(len(loops) - len(right.shape), len(loops)) if along is None else along
        equation = f"{loops},{''.join(loops[dim] for dim in along)}->{loops}"
        body = f"%r = arith.{verb} %a, %b : {left.element}"
        return self.generic(equation, [left, right], left.element, body)

    def dequantized(self, weight, axis=-1):
        axis %= len(weight.shape)
        wide = self.cast(weight, "sitofp", "f32")
        return self.binary("mulf", wide, self.scale(weight.shape[axis]), [axis])

    def transpose(self, value):
        return self.op(
            f"linalg.transpose ins({value.name} : {value.type}) "
            f"outs({self.empty(value.shape[::-1], value.element).name} : $T) permutation = [1, 0]",
            value.shape[::-1],
            value.element,
        )

    def collapse(self, value, groups):
        shape = [int(np.prod([value.shape[dim] for dim in group])) for group in groups]
        text = f"tensor.collapse_shape {value.name} {groups} : {value.type} into $T"
        return self.op(text, shape, value.element)

    def named(self, name, left, right, init, attributes=""):
        ins = f"ins({left.name}, {right.name} : {left.type}, {right.type})"
        text = f"linalg.{name} {attributes} {ins} outs({init.name} : $T) -> $T"
        return self.op(text, init.shape, init.element)

    def matmul(self, left, right, init=None, element=None):
        shape = (left.shape[0], right.shape[1])
        init = init or self.filled(shape, element or left.element, left)
        return self.named("matmul", left, right, init)

    def softmax(self, value, dim=-1, init=None):
        init = init or self.empty(value.shape, value.element, value)
        operands = f"ins({value.name} : $T) outs({init.name} : $T)"
        text = f"linalg.softmax dimension({dim % len(value.shape)}) {operands} -> $T"
        return self.op(text, value.shape, value.element)

    def conv(self, image, weight):
        (batch, height, width, _), (rows, columns, _, features) = image.shape, weight.shape
        init = self.filled((batch, height - rows + 1, width - columns + 1, features), "f32")
        return self.named("conv_2d_nhwc_hwcf", image, weight, init)

    def conv_nchw(self, image, weight):
        (batch, _, height, width), (features, _, rows, columns) = image.shape, weight.shape
        init = self.filled((batch, features, height - rows + 1, width - columns + 1), "f32")
        return self.named("conv_2d_nchw_fchw", image, weight, init)

    def gather(self, table, ids):
        body = (
            f"%row = arith.index_cast %a : {ids.element} to index\n"
            "%column = linalg.index 1 : index\n"
            f"%r = tensor.extract {table.name}[%row, %column] : {table.type}"
        )
        return self.generic("i->ij", [ids], table.element, body, sizes={"j": table.shape[1]})

    def text(self, *results):
        arguments = ", ".join(f"{value.name}: {value.type}" for value in self.arguments)
        types = ", ".join(value.type for value in results)
        names = ", ".join(value.name for value in results)
        head = f"func.func @{self.name}({arguments}) -> ({types}) {{"
        return "\n".join([*self.globals, head, *self.lines, f"return {names} : {types}", "}", ""])

    def save(self, folder, *results, name="model.mlir"):
        path = folder / name
        path.write_text(self.text(*results), encoding="utf-8")
        return path


def layers(folder, *names, size=64, rows=4, name="model.mlir"):
    """A chain of matmuls, each with a square i8 weight and a scale for each column."""
    p = Program()
    x = p.argument((rows, size))
    for each in names or ["w"]:
        x = p.matmul(x, p.dequantized(p.weight(size, size, name=each)))
    return p.save(folder, x, name=name)


def policy_file(folder, text, extends="compact", name="policy.toml"):
    path = folder / name
    base = f'extends = "{extends}"\n' if extends else ""
    path.write_text(f"version = 1\n{base}{text}", encoding="utf-8")
    return path


def measured(*modules, **options):
    """Returns each module's measurement and outputs, from one call."""
    outcomes = measure_side_by_side(list(map(Subject, modules)), quick(**options), outputs=True)
    for outcome in outcomes:
        assert_rows_add_up(outcome.measurement)
    return outcomes


def against_stock(model, policy="compact", flags=(), tolerance=1e-5, **options):
    """Returns the plan and both measurements, having checked that the outputs agree."""
    modules = [model.with_suffix(f".{name}.vmfb") for name in ("ours", "stock")]
    build = hoistcheck.compile(model, modules[0], policy, flags=flags)
    key = model.read_bytes(), *flags, repr(options)
    if key not in _STOCK:
        hoistcheck.compile(model, modules[1], "stock", flags=flags)
        (_STOCK[key],) = measured(modules[1], **options)
    ours, stock = measured(modules[0], **options)[0], _STOCK[key]
    for actual, expected in zip(ours.outputs, stock.outputs, strict=True):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )
    return build.plan, ours.measurement, stock.measurement


def command(capture, *words, entry=main):
    """Runs the command line in this process. Returns its status, stdout and stderr."""
    try:
        status = entry([str(word) for word in words])
    except SystemExit as ended:
        status = ended.code
    return status, *capture.readouterr()
