"""The function that a front end asks for, against NumPy. Its kernels trap outside their buffers."""

import platform
import subprocess
from dataclasses import replace

import iree.runtime
import numpy as np
import pytest

from hoistcheck.codegen.group_query import GroupQuery, TensorType, group_query_attention
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import resolve_target
from tests.codegen.bounds import check_bounds, in_child
from tests.programs import HOST

pytestmark = pytest.mark.compiles

ANGLES, ROOM = 160, 150
DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32, "i64": np.int64}


def form_of(heads, *, real="f32", cache="f32", pairs=0, extra=(), joined=False, **options):
    queries, keys, size = heads
    inputs = {"query": (real, None, None, (queries + 2 * keys * joined) * size)}
    inputs |= dict.fromkeys(() if joined else ("key", "value"), (real, None, None, keys * size))
    room = ROOM if options.get("in_place") else None
    inputs |= dict.fromkeys(("past_keys", "past_values"), (cache, None, keys, room, size))
    inputs |= {"lasts": ("i32", None), "context": ("i32", None)}
    inputs |= dict.fromkeys(("cos", "sin") if pairs else (), (real, None, pairs))
    optional = {"positions": ("i64", None, None), "sinks": ("f32", queries)}
    inputs |= {name: optional[name] for name in extra}
    types = {name: TensorType(element, tuple(sizes)) for name, (element, *sizes) in inputs.items()}
    return GroupQuery(
        inputs=types, query_heads=queries, key_heads=keys, head_size=size, scale=0.3, **options
    )


FORMS = {
    "grouped": form_of((6, 2, 64), pairs=32, in_place=True, cache="f16"),
    "odd": form_of((2, 2, 21), pairs=4, extra=["positions", "sinks"], interleaved=True, window=19),
    "wide": form_of((8, 1, 80), real="f16", cache="f16", joined=True, softcap=3.0),
}


def feeds_for(form, ends, length, seed=0):
    """`ends` has each entry's length after the call."""
    random, total = np.random.default_rng(seed), max(ends, default=length)
    sizes = {"past": total - length, "context": total, "cos": ANGLES, "sin": ANGLES}
    feeds = {}
    for name, type_ in form.inputs.items():
        dynamic = {"past": [len(ends), sizes["past"]]}.get(
            name[:4], [sizes.get(name, len(ends)), length]
        )
        shape = [dynamic.pop(0) if size is None else size for size in type_.sizes]
        values = random.integers(0, 20, shape) if name == "positions" else random.normal(size=shape)
        feeds[name] = values.astype(DTYPES[type_.element])
    return feeds | {"lasts": np.array(ends, np.int32) - 1}


def rotated(form, feeds, heads, positions):
    """`heads` is [tokens, heads, size]."""
    if "cos" not in feeds:
        return heads
    cos, sin = (feeds[name][positions, None].astype(float) for name in ("cos", "sin"))
    pairs, turned = cos.shape[-1], heads.copy()
    halves = slice(0, pairs), slice(pairs, 2 * pairs)
    first, second = (slice(n, 2 * pairs, 2) for n in (0, 1)) if form.interleaved else halves
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return turned


def expected(form, feeds):
    (batch, length, _), total, group = (
        feeds["query"].shape,
        len(feeds["context"]),
        form.query_heads // form.key_heads,
    )
    joined = np.concatenate([feeds[n] for n in ("query", "key", "value") if n in feeds], 2)
    heads = joined.astype(float).reshape(
        batch, length, form.query_heads + 2 * form.key_heads, form.head_size
    )
    more = [(0, 0), (0, 0), (0, max(total - feeds["past_keys"].shape[2], 0)), (0, 0)]
    keys, values = (np.pad(feeds[name], more) for name in ("past_keys", "past_values"))
    result = np.zeros((batch, length, form.query_heads, form.head_size))
    for entry, end in enumerate(feeds["lasts"] + 1):
        start = 0 if length == total else end - length
        rows = positions = start + np.arange(length)
        if "positions" in feeds and length:
            given = feeds["positions"]
            positions = given[0, 0] + rows if length == total else given[entry]
        query, key, value = np.split(heads[entry], [form.query_heads, -form.key_heads], 1)
        for cache, new in (keys, rotated(form, feeds, key, positions)), (values, value):
            cache[entry, :, start : start + length] = new.swapaxes(0, 1)
            if not form.in_place:
                cache[entry, :, start + length :] = 0
        k, v = (each[entry, :, :end].astype(float).repeat(group, 0) for each in (keys, values))
        scores = np.einsum("thd,hkd->htk", rotated(form, feeds, query, positions), k) * form.scale
        scores = np.tanh(scores / form.softcap) * form.softcap if form.softcap else scores
        ages = rows[:, None] - np.arange(end)
        powers = np.exp(scores) * ((ages >= 0) & (ages < (form.window or total)))
        sink = np.exp(feeds["sinks"])[:, None, None] if "sinks" in feeds else 1e-300
        result[entry] = np.einsum("htk,hkd->thd", powers / (powers.sum(2, keepdims=True) + sink), v)
    return result.reshape(batch, length, form.query_heads * form.head_size), keys, values


def compile_forms(forms, folder, flags):
    target, texts = resolve_target(Compiler.find(), Flags(flags)), []
    for name, form in forms.items():
        text = group_query_attention(form, target).replace("@self", f"@{name}")
        texts.append(text.replace("util.func private", "util.func public"))
    (folder / "model.mlir").write_text("\n".join(texts))
    words = [folder / "model.mlir", *flags, "-o", folder / "model.vmfb"]
    subprocess.run([Compiler.find().path, *words], check=True)
    return folder / "model.vmfb"


def call(module, name, feeds):
    return [np.array(each.to_host()) for each in module[name](*feeds.values())]


def check_forms(path, forms):
    module = iree.runtime.load_vm_flatbuffer(path.read_bytes(), driver="local-sync")
    sizes = [([n], n) for n in (0, 1, 2, 5, 17, 67, 130)] + [([30, 9], 30), ([], 3)]
    sizes += [([n, n // 2 + 1], 1) for n in (2, 16, 17, 64, 65, 150)] + [([90, 70], 7), ([40], 0)]
    for name, form in forms.items():
        tolerance = 2e-3 if form.inputs["past_keys"].element == "f16" else 1e-5
        for seed, size in enumerate(sizes):
            feeds = feeds_for(form, *size, seed)
            for actual, right in zip(call(module, name, feeds), expected(form, feeds), strict=True):
                limit = tolerance * np.abs(right).max(initial=0)
                np.testing.assert_allclose(actual, right, 0, limit, err_msg=f"{name} at {size}")
        for last in (-(2**31), -2, -1, 3, 40, 2**31 - 1):
            feeds = feeds_for(form, [40, 40], 5)
            right = expected(form, feeds)[0]
            feeds["lasts"][0] = last
            result = call(module, name, feeds)[0]
            assert np.isnan(result[0]).all()
            np.testing.assert_allclose(result[1], right[1], 0, tolerance * np.abs(right).max())
        for position in (-(2**63), -1, ANGLES, 2**63 - 1) if "positions" in form.inputs else ():
            for ends in [9], [5]:
                feeds = feeds_for(form, ends, 5)
                feeds["positions"][:] = position
                assert np.isnan(call(module, name, feeds)[0][0, 0]).any()
                no_angles = {name: feeds[name][:0] for name in ("cos", "sin")}
                assert np.isnan(call(module, name, feeds | no_angles)[0]).all()
        feeds = feeds_for(form, [9], 5)
        with pytest.raises(RuntimeError, match="shorter than the new tokens"):
            call(module, name, feeds | {"context": feeds["context"][:4]})
        with pytest.raises(RuntimeError, match="differ in their batch sizes"):
            call(module, name, feeds | {"lasts": feeds["lasts"][:0]})
        longer = {"context": np.zeros(ROOM + 1, np.int32), "lasts": np.array([ROOM], np.int32)}
        if form.in_place:
            with pytest.raises(RuntimeError, match="longer than the cache's 150 positions"):
                call(module, name, feeds | longer)
        else:
            assert np.isnan(call(module, name, feeds | longer)[0]).all()


def test_each_form_at_many_sizes_and_with_hostile_lengths(tmp_path, monkeypatch):
    check_bounds(monkeypatch)
    in_child(check_forms, compile_forms(FORMS, tmp_path, HOST), FORMS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64"])
def test_avx2_and_a_cpu_that_gets_no_other_kernel(cpu, tmp_path):
    forms = {"odd": FORMS["odd"], "grouped": replace(FORMS["grouped"], window=70)}
    check_forms(
        compile_forms(forms, tmp_path, (*HOST[:2], f"--iree-llvmcpu-target-cpu={cpu}")), forms
    )
