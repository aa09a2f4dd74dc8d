"""Layers as MLIR beside their values in NumPy. Many share one module, which is compiled once."""

from dataclasses import dataclass, field
from pathlib import Path

import iree.runtime
import ml_dtypes
import numpy as np

import hoistcheck
from hoistcheck.policy.loading import policy_from_table
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import resolve_target
from tests.programs import HOST, Program, Value

_NAMES = {"int8": "i8", "uint8": "i8", "int32": "i32", "float32": "f32", "float16": "f16"}


@dataclass(frozen=True)
class Known:
    """A value of the program, with the array that it holds."""

    value: Value
    array: np.ndarray


@dataclass
class Layers:
    """Entry points of one module. Each has calls, with the outputs that they should give."""

    seed: int = 0
    programs: dict = field(default_factory=dict)
    calls: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)

    def program(self, name):
        return Program(name, seed=self.seed + len(self.programs))

    def add(self, p, result, calls):
        """`calls` has pairs of inputs and the expected output, in float64 or as integers."""
        self.programs[p.name], self.calls[p.name] = p.text(result), list(calls)

    def compile(self, folder, flags=HOST, **policy):
        model, module = folder / "layers.mlir", folder / "layers.vmfb"
        model.write_text("\n".join(self.programs.values()))
        table = {"version": 1, "extends": "compact"} | policy
        build = hoistcheck.compile(model, module, policy_from_table(table, "test"), flags=flags)
        return Compiled(self, module, build)


@dataclass(frozen=True)
class Compiled:
    layers: Layers
    module: Path
    build: object

    def methods(self, name):
        """The choices for the contractions of one entry point."""
        return [
            each
            for entry in self.build.plan.entries
            for each in entry.decision.widening
            if entry.candidate.function == name and each.consumer.contracts
        ]

    def check(self, name, run=None):
        """Integers must be exact. Floats may differ by the rounding of a sum in f32."""
        run = run or self.runner()
        for inputs, expected in self.layers.calls[name]:
            actual = run(name, inputs)
            assert actual.shape == expected.shape
            if expected.dtype.kind == "f":
                tolerance = 3e-6 * np.abs(expected).max(initial=0)
                np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
            else:
                np.testing.assert_array_equal(actual, expected)

    def check_all(self):
        run = self.runner()
        for name in self.layers.calls:
            self.check(name, run)

    def runner(self, driver="local-sync"):
        context = iree.runtime.SystemContext(config=iree.runtime.Config(driver))
        context.add_vm_module(
            iree.runtime.VmModule.copy_buffer(context.instance, self.module.read_bytes())
        )

        def run(name, inputs):
            signless = [each.view(np.int8) if each.dtype == np.uint8 else each for each in inputs]
            return np.array(context.modules.module[name](*signless).to_host())

        return run


def uniform(p, *shape, dtype=np.float32):
    """Floats have a large mean, and integers their whole range."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return p.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return (3 + p.random.standard_normal(shape)).astype(dtype)


def rounded(x, block, lifts=False):
    """Returns floats as 8-bit codes times a scale for each block of the last axis."""
    channels = x.shape[-1]
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -channels % block)])
    blocks = padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block)
    largest = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-35))
    steps = np.where(lifts & (blocks >= 0).all(-1, keepdims=True), 254, 127).astype(np.float32)
    codes = np.rint(blocks.astype(float) * (steps / largest))
    return (codes * largest / steps).reshape(padded.shape)[..., :channels]


def host_features():
    return resolve_target(Compiler.find(), Flags(HOST)).features


def stored(p, array, element=None):
    return p.constant(array, element=element or _NAMES[array.dtype.name])


def i8_channels(p, *shape, axis=-1):
    q, scale = uniform(p, *shape, dtype=np.int8), p.random.uniform(1e-3, 0.1, shape[axis])
    scale, axis = scale.astype(np.float32), axis % len(shape)
    wide = p.binary("mulf", p.cast(stored(p, q), "sitofp", "f32"), stored(p, scale), [axis])
    return Known(wide, q * scale.reshape(-1, *[1] * (len(shape) - 1 - axis)))


def _blocked(p, codes, array, block, *, zero, scale_type=np.float32):
    """`codes` is [columns, depth] of floats. Returns its transpose, less a zero, times a scale."""
    columns, depth = array.shape
    shape = (columns, depth // block, block)
    text = f"tensor.expand_shape {codes.name} [[0], [1, 2]] output_shape {list(shape)}"
    value, array = (
        p.op(f"{text} : {codes.type} into $T", shape, codes.element),
        array.reshape(shape),
    )
    if zero is not None:
        zeros = p.cast(stored(p, zero), "uitofp", codes.element)
        value, array = p.binary("subf", value, zeros, [0, 1]), array - zero[..., None]
    scale = p.random.uniform(1e-3, 0.1, shape[:2]).astype(scale_type)
    value = p.binary("mulf", value, stored(p, scale), [0, 1])
    array = array.astype(scale_type) * scale[..., None]
    value = p.collapse(value, [[0], [1, 2]])
    value = value if codes.element == "f32" else p.cast(value, "extf", "f32")
    return Known(p.transpose(value), array.reshape(columns, depth).T.astype(np.float32))


def u8_blocks(p, depth, columns):
    q = uniform(p, columns, depth, dtype=np.uint8)
    codes, zero = (
        p.cast(stored(p, q), "uitofp", "f32"),
        uniform(p, columns, depth // 16, dtype=np.uint8),
    )
    return _blocked(p, codes, q.astype(np.float32), 16, zero=zero)


def fields(p, depth, columns, bits=4, word=np.uint8):
    """Returns [columns, depth] of codes, unpacked from words along the depth."""
    width, element = np.iinfo(word).bits, _NAMES[np.dtype(word).name]
    packed = uniform(p, columns, depth * bits // width, dtype=word)
    shifts = np.arange(0, width, bits, dtype=word)
    body = (
        f"%mask = arith.constant {2**bits - 1} : {element}\n"
        f"%shifted = arith.shrui %a, %b : {element}\n%r = arith.andi %shifted, %mask : {element}"
    )
    codes = p.generic("nk,f->nkf", [stored(p, packed), stored(p, shifts)], element, body)
    array = (packed[..., None] >> shifts) & (2**bits - 1)
    return Known(p.collapse(codes, [[0], [1, 2]]), array.reshape(columns, depth))


def sub_byte(p, depth, columns, *, bits=4, word=np.uint8, zeros=True, scale_type=np.float32):
    codes = fields(p, depth, columns, bits, word)
    wide = p.cast(codes.value, "uitofp", _NAMES[np.dtype(scale_type).name])
    zero = p.random.integers(0, 2**bits, (columns, depth // 32), np.uint8) if zeros else None
    return _blocked(p, wide, codes.array.astype(np.float32), 32, zero=zero, scale_type=scale_type)


def table(p, depth, columns):
    codes, levels = fields(p, depth, columns), p.random.standard_normal(16, np.float32)
    entries = stored(p, levels)
    body = f"%at = arith.index_castui %a : i8 to index\n%r = tensor.extract {entries.name}[%at]"
    wide = p.generic("nk->nk", [codes.value], "f32", f"{body} : {entries.type}")
    return _blocked(p, wide, levels[codes.array], 32, zero=None)


def halves(p, depth, columns, element):
    array = p.random.standard_normal((depth, columns)).astype(
        np.float16 if element == "f16" else ml_dtypes.bfloat16
    )
    return Known(p.cast(stored(p, array, element), "extf", "f32"), array.astype(np.float32))


def floats(p, *shape):
    array = p.random.standard_normal(shape, np.float32)
    return Known(stored(p, array), array)


def contract(
    p, loops, maps, x, w, shape, element, product="%product = arith.mulf %a, %b : f32", init=None
):
    """`loops` names them, with the reductions after a `|`. `maps` indexes x, w and the result."""
    kept, summed = loops.split("|")
    maps = (f"affine_map<({','.join(kept + summed)}) -> ({each})>" for each in maps)
    kinds = ['"parallel"'] * len(kept) + ['"reduction"'] * len(summed)
    init, add = init or p.filled(shape, element, x), "addf" if element == "f32" else "addi"
    return p.op(
        f"linalg.generic {{indexing_maps = [{', '.join(maps)}], "
        f"iterator_types = [{', '.join(kinds)}]}}"
        f" ins({x.name}, {w.name} : {x.type}, {w.type}) outs({init.name} : $T) {{\n"
        f"^bb0(%a: {x.element}, %b: {w.element}, %out: {element}):\n{product}\n"
        f"%r = arith.{add} %out, %product : {element}\nlinalg.yield %r : {element}\n}} -> $T",
        shape,
        element,
    )


def integer_product(x_cast, x_zero, w_cast="extsi", w_zero=0):
    return (
        f"%xz = arith.constant {x_zero} : i32\n%wz = arith.constant {w_zero} : i32\n"
        f"%xe = arith.{x_cast} %a : i8 to i32\n%we = arith.{w_cast} %b : i8 to i32\n"
        "%x = arith.subi %xe, %xz : i32\n%w = arith.subi %we, %wz : i32\n"
        "%product = arith.muli %x, %w : i32"
    )


def padded(p, x, sides, number):
    """`sides` has the padding before and after each dimension."""
    low, high = ([pair[side] for pair in sides] for side in (0, 1))
    shape = [
        size if size == "?" else size + sum(pair) for size, pair in zip(x.shape, sides, strict=True)
    ]
    value = p.scalar(number, x.element)
    indices = ", ".join(f"%i{n}: index" for n in range(len(sides)))
    body = f"^bb0({indices}):\ntensor.yield {value.name} : {x.element}"
    text = f"tensor.pad {x.name} low{low} high{high} {{\n{body}\n}} : {x.type} to $T"
    return p.op(text, shape, x.element)


def windows(image, window, stride, dilation):
    """Returns [batch, rows, columns, window rows, window columns, channels] of an NHWC image."""
    span = [(size - 1) * dilation + 1 for size in window]
    views = np.lib.stride_tricks.sliding_window_view(image, span, axis=(1, 2))
    return np.moveaxis(views[:, ::stride, ::stride, :, ::dilation, ::dilation], 3, -1)
