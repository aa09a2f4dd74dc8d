"""Writes a small quantized CNN to build/model.mlir, and shows stock IREE against `compact`."""

import argparse
import shlex
import sys
from pathlib import Path

import numpy as np

from hoistcheck.cli import main

MODEL = Path("build/model.mlir")
FILTERS = {"conv1": (3, 3, 3, 32), "conv2": (3, 3, 32, 64), "conv3": (3, 3, 64, 64)}
IMAGE, CLASSES = 12, 100


def tensor(*shape: int, element: str = "f32") -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>"


def dequantized(name: str, shape: tuple[int, ...], random: np.random.Generator) -> str:
    """Defines `%name` as i8 data times a scale for each output channel."""
    data = random.integers(-127, 128, shape, np.int8).tobytes().hex()
    scale = random.uniform(0.0005, 0.001, shape[-1]).astype(np.float32).tobytes().hex()
    narrow, wide, scales = tensor(*shape, element="i8"), tensor(*shape), tensor(shape[-1])
    return f"""
  %{name}_q = stablehlo.constant dense<"0x{data}"> : {narrow} loc("{name}.weight")
  %{name}_s = stablehlo.constant dense<"0x{scale}"> : {scales} loc("{name}.scale")
  %{name}_f = stablehlo.convert %{name}_q : ({narrow}) -> {wide}
  %{name}_b = stablehlo.broadcast_in_dim %{name}_s, dims = [{len(shape) - 1}] : ({scales}) -> {wide}
  %{name} = stablehlo.multiply %{name}_f, %{name}_b : {wide}"""


def model_text() -> str:
    random = np.random.default_rng(0)
    size, body = IMAGE, ""
    given = current = tensor(1, size, size, 3)
    for layer, (name, shape) in enumerate(FILTERS.items()):
        size -= 2
        result = tensor(1, size, size, shape[-1])
        body += f"""{dequantized(name, shape, random)}
  %y{layer} = stablehlo.convolution(%x{layer}, %{name})
    dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {{}}
    {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}
    : ({current}, {tensor(*shape)}) -> {result}
  %x{layer + 1} = stablehlo.tanh %y{layer} : {result}"""
        current = result
    head = (size * size * shape[-1], CLASSES)
    flat, logits = tensor(1, head[0]), tensor(1, CLASSES)
    return f"""func.func @main(%x0: {given}) -> {logits} {{{body}{dequantized("head", head, random)}
  %flat = stablehlo.reshape %x{len(FILTERS)} : ({current}) -> {flat}
  %logits = stablehlo.dot %flat, %head : ({flat}, {tensor(*head)}) -> {logits}
  return %logits : {logits}
}}
"""


def write_model() -> None:
    MODEL.parent.mkdir(exist_ok=True)
    MODEL.write_text(model_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-only", action="store_true", help="only write the model")
    model_only = parser.parse_args().model_only
    write_model()
    if model_only:
        sys.exit()
    for words in (["explain", str(MODEL), "conv1.weight"], ["report", str(MODEL)]):
        print(f"\n$ hoistcheck {shlex.join(words)}", flush=True)
        if status := main(words):
            sys.exit(status)
