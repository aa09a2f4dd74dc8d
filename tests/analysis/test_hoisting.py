"""The model of one hoisting run, against the pass itself."""

import os
import random
from collections import Counter

import numpy as np
import pytest
from iree.compiler import ir, passmanager

import hoistcheck
from hoistcheck.ir.types import value_type
from tests.programs import Program

ORACLE = "builtin.module(iree-global-optimization-hoist-constant-expressions)"
SEEDS = int(os.environ.get("HOISTCHECK_SEEDS", "120"))
# 600 x 600 elements are under IREE's threshold as i8, and over it as f32.
SHAPES = [(4, 6), (6, 4), (600, 600)]
CASTS = {
    "i4": [("extui", "i8"), ("sitofp", "f32")],
    "i8": [("sitofp", "f32"), ("extsi", "i32"), ("trunci", "i4"), ("sitofp", "f16")],
    "i32": [("sitofp", "f32"), ("trunci", "i8"), ("trunci", "i1")],
    "i1": [("uitofp", "f32")],
    "f16": [("extf", "f32")],
    "f32": [("truncf", "f16"), ("fptosi", "i8"), ("truncf", "f8E4M3FN")],
    "f8E4M3FN": [("extf", "f32")],
}


class RandomGraph(Program):
    """Roots and arguments, then ops on whatever came before."""

    def __init__(self, seed, name):
        super().__init__(name, seed)
        self.choice = (rng := random.Random(f"{seed}{name}")).choice
        self.tensors = [self.root() for _ in range(rng.randint(1, 3))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_cast, self.step_binary] * 3
        for _ in range(rng.randint(3, 16)):
            recent = self.tensors[-rng.randint(1, 4) :]
            self.tensors.append(self.choice(steps)(self.choice(recent)))
        self.results = [self.tensors[-1], *rng.sample(self.tensors, rng.randint(0, 2))]

    def root(self, shape=None, element=None):
        shape, element = shape or self.choice(SHAPES), element or self.choice(list(CASTS))
        kind = self.choice(["constant"] * 4 + ["parameter", "mutable", "argument"])
        if kind == "argument":
            return self.argument(shape, element)
        if kind == "constant":
            return self.op(f"arith.constant dense<{self.one(element)}> : $T", shape, element)
        value = self.parameter(f"key{len(self.globals)}", shape, element)
        symbol = f"@p{len(self.globals) - 1}"
        mutable = "mutable " * (kind == "mutable")
        self.globals[-1] = self.globals[-1].replace(symbol, f"{mutable}{symbol}_{self.name}")
        self.lines[-1] = self.lines[-1].replace(symbol, f"{symbol}_{self.name}")
        return value

    @staticmethod
    def one(element):
        return "1.0" if element.startswith("f") else "1"

    @staticmethod
    def add(element):
        return "addf" if element.startswith("f") else "addi"

    def scalar_like(self, x):
        if self.choice([True, False]):
            return self.scalar(self.one(x.element), x.element)
        zero = self.scalar(0, "index").name
        return self.op(f"tensor.extract {x.name}[{zero}, {zero}] : {x.type}", None, x.element)

    def step_cast(self, x):
        return self.cast(x, *self.choice(CASTS[x.element]))

    def step_binary(self, x):
        alike = [t for t in self.tensors if (t.shape, t.element) == (x.shape, x.element)]
        other = self.choice([*alike, None, None]) or self.root(x.shape, x.element)
        return self.binary(self.add(x.element), x, other)

    def step_row(self, x):
        return self.binary(self.add(x.element), x, self.root(x.shape[1:], x.element))

    def step_plain_op(self, x):
        return self.op(f"arith.{self.add(x.element)} {x.name}, {x.name} : $T", x.shape, x.element)

    def step_costly_cast(self, x):
        if x.element != "i8":
            return x
        body = "%f = arith.sitofp %a : i8 to f32\n%r = math.exp %f : f32"
        return self.generic("ij->ij", [x], "f32", body)

    def step_transpose(self, x):
        copied = "ij->ji", [x], x.element, f"%r = arith.bitcast %a : {x.element} to {x.element}"
        return self.transpose(x) if self.choice([True, False]) else self.generic(*copied)

    def step_reshape(self, x):
        flat, shape = self.collapse(x, [[0, 1]]), x.shape[::-1]
        text = f"tensor.expand_shape {flat.name} [[0, 1]] output_shape {list(shape)}"
        return self.op(f"{text} : {flat.type} into $T", shape, x.element)

    def step_slice(self, x):
        shape = (max(x.shape[0] // 2, 1), x.shape[1])
        text = f"tensor.extract_slice {x.name}[0, 0] {list(shape)} [1, 1] : {x.type} to $T"
        return self.op(text, shape, x.element)

    def step_pad(self, x):
        value = self.scalar_like(x)
        region = f"^bb0(%i: index, %j: index):\ntensor.yield {value.name} : {x.element}"
        text = f"tensor.pad {x.name} low[0, 0] high[1, 0] {{\n{region}\n}} : {x.type} to $T"
        return self.op(text, (x.shape[0] + 1, x.shape[1]), x.element)

    def step_reduce_and_broadcast(self, x):
        body = f"%r = arith.{self.add(x.element)} %a, %out : {x.element}"
        sums = self.generic("ij->i", [x], x.element, body)
        broadcast = self.generic("i->ij", [sums], x.element, "", sizes={"j": x.shape[1]})
        self.lines[-1] = self.lines[-1].replace("yield %r", "yield %a")
        return broadcast

    def step_capture(self, x):
        body = f"%r = arith.{self.add(x.element)} %a, {self.scalar_like(x).name} : {x.element}"
        return self.generic("ij->ij", [self.root(x.shape, x.element)], x.element, body)

    def step_gather(self, x):
        return self.gather(x, self.root((x.shape[0],), "i32"))

    def step_iota(self, x):
        body = "%n = linalg.index 0 : index\n%r = arith.index_cast %n : index to i32"
        return self.generic("->ij", [], "i32", body, sizes=dict(zip("ij", x.shape, strict=True)))

    def step_matmul(self, x):
        wanted = x.element in ("f32", "i32")
        return self.matmul(x, self.root(x.shape[::-1], x.element)) if wanted else x

    def step_barrier(self, x):
        return self.op(f"util.optimization_barrier {x.name} : $T", x.shape, x.element)

    def step_branch(self, x):
        condition = self.scalar_like(self.root(x.shape, "i1"))
        start = len(self.lines)
        inner = self.step_binary(x)
        body, self.lines = "\n".join(self.lines[start:]), self.lines[:start]
        branches = (
            f"{{\n{body}\nscf.yield {inner.name} : $T\n}} else {{\nscf.yield {x.name} : $T\n}}"
        )
        return self.op(f"scf.if {condition.name} -> $T {branches}", x.shape, x.element)


def globals_made(text):
    with ir.Context():
        module = ir.Module.parse(text)
        passmanager.PassManager.parse(ORACLE).run(module.operation)
        made = [
            value_type(op.attributes["type"].value)
            for op in module.body.operations
            if op.operation.name == "util.global" and "__hoisted" in op.attributes["sym_name"].value
        ]
    return Counter(type_.bytes if type_.is_tensor else type_.bits // 8 for type_ in made)


def test_as_is_finds_each_global_that_the_pass_makes(tmp_path):
    total, path = 0, tmp_path / "graph.mlir"
    for seed in range(SEEDS):
        graphs = [RandomGraph(seed, name) for name in ("first", "second")[: 1 + seed % 2]]
        path.write_text("".join(graph.text(*graph.results) for graph in graphs))
        plan = hoistcheck.analyze(path, as_is=True)
        hoisted = [e.candidate for e in plan.entries if e.candidate.stock.placement != "inline"]
        expected = globals_made(path.read_text())
        assert Counter(candidate.result_bytes for candidate in hoisted) == expected, f"seed {seed}"
        total += expected.total()
    assert total > SEEDS


@pytest.mark.parametrize(("extra", "placement"), [(0, "fold"), (1, "inline")])
def test_the_threshold_is_exact_and_follows_the_flag(tmp_path, extra, placement):
    p = Program()
    path = p.save(tmp_path, p.dequantized(p.weight(16, 16)))
    flag = f"--iree-opt-const-expr-max-size-increase-threshold={1024 - 256 - 64 - extra}"
    (entry,) = hoistcheck.analyze(path, flags=[flag], as_is=True).entries
    assert entry.candidate.stock.placement == placement


def test_a_chain_10_000_ops_deep_needs_no_recursion(tmp_path):
    p = Program()
    value = p.op(f"arith.sitofp {p.weight(8, 8).name} : tensor<8x8xi8> to $T", (8, 8), "f32")
    other = p.constant(np.arange(64, dtype=np.float32).reshape(8, 8) + 1)
    for _ in range(10_000):
        value = p.op(f"arith.addf {value.name}, {other.name} : $T", (8, 8), "f32")
    path = p.save(tmp_path, p.matmul(p.argument((2, 8)), value))
    plan = hoistcheck.analyze(path, as_is=True)
    hoisted = [entry for entry in plan.entries if entry.candidate.stock.placement == "fold"]
    assert hoisted[-1].candidate.uses[0].consumer == "matmul"
    assert hoisted[-1].candidate.source_bytes == 64 + 256
