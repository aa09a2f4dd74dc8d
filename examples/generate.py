"""Compiles a language model from onnxruntime-genai's builder, and prints a completion.

    python examples/generate.py FOLDER "The capital of France is" [--tokens 40]

It needs the `tokenizers` package. The module is kept in the folder for the next run.
"""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import onnx
from numpy.typing import NDArray

import hoistcheck


def sliding_windows(graph: onnx.GraphProto) -> dict[str, int]:
    """Returns the cache inputs that hold only a sliding window, each with the window's length."""
    windows = {}
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if numbers.get("sliding_window_cache"):
            windows |= dict.fromkeys(node.input[3:5], numbers["local_window_size"])
    return windows


def empty_cache(
    names: Sequence[str], empty: NDArray[Any], windows: Mapping[str, int] | None
) -> dict[str, NDArray[Any]]:
    """Returns each cache input before the first token."""
    cache = {name: empty for name in names if name.startswith("past")}
    for name, length in (windows or {}).items():
        cache[name] = np.zeros((*empty.shape[:2], length, empty.shape[3]), empty.dtype)
    return cache


class Decoder:
    """A compiled language model, and the cache of one sequence.

    The module takes the inputs of its ONNX file, here `names`, and returns the logits and then the
    new cache. `empty` is one tensor of the cache before the first token: zeros of the length that
    --cache-length fixed, or else of length 0. Those in `windows` have the length given there.
    """

    def __init__(
        self,
        module: Path,
        names: Sequence[str],
        empty: NDArray[Any],
        driver: str = "local-sync",
        archive: Path | None = None,
        windows: Mapping[str, int] | None = None,
    ) -> None:
        instance, self._device = rt.VmInstance(), rt.get_device(driver)
        modules = [rt.create_hal_module(instance, self._device)]
        if archive is not None:
            index = rt.ParameterIndex()
            index.load(str(archive))
            modules.append(rt.create_io_parameters_module(instance, index.create_provider("model")))
        modules.append(rt.VmModule.mmap(instance, str(module)))
        self._context = rt.VmContext(instance, modules)
        entry = next(n for n in modules[-1].function_names if "$" not in n and n != "__init")
        self._function = modules[-1].lookup_function(entry)
        self._names = names
        self._cache = [self._upload(each) for each in empty_cache(names, empty, windows).values()]
        self.length = 0
        """How many tokens the cache holds."""

    def __call__(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Appends tokens to the sequence, and returns the logits after each."""
        end = self.length + len(tokens)
        given = {"input_ids": tokens, "attention_mask": [1] * end}
        given["position_ids"] = range(self.length, end)
        cache, arguments = iter(self._cache), rt.VmVariantList(len(self._names))
        for name in self._names:
            is_given = name in given
            arguments.push_ref(self._upload(np.array([given[name]])) if is_given else next(cache))
        results = rt.VmVariantList(1 + len(self._cache))
        self._context.invoke(self._function, arguments, results)
        self._cache = [results.get_as_ref(index) for index in range(1, len(results))]
        self.length = end
        logits = results.get_as_object(0, rt.HalBufferView)
        return rt.DeviceArray(self._device, logits).to_host()[0].copy()

    def _upload(self, array: NDArray[Any]) -> rt.VmRef:
        return rt.asdevicearray(self._device, array)._buffer_view.ref


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="what the builder wrote")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--cache-length", type=int, default=1024)
    parser.add_argument("--driver", default="local-task", help="local-sync uses one thread")
    args = parser.parse_args()
    for name in ("genai_config.json", "tokenizer.json"):
        if not (args.folder / name).is_file():
            parser.error(f"{args.folder} has no {name}. Give the folder that the builder wrote.")

    from tokenizers import Tokenizer

    config = json.loads((args.folder / "genai_config.json").read_bytes())["model"]
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, a Tokenizer is only for editing.
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(args.prompt).ids
    if not 0 < len(prompt) < args.cache_length:
        parser.error(f"the prompt has {len(prompt)} tokens. It needs 1 to --cache-length - 1.")
    model = args.folder / config["decoder"]["filename"]
    module = model.with_suffix(f".{args.cache_length}.vmfb")
    if not module.exists() or module.stat().st_mtime < model.stat().st_mtime:
        print(f"compiling {model}", file=sys.stderr)
        options = hoistcheck.OnnxOptions({"batch_size": 1}, cache_length=args.cache_length)
        hoistcheck.compile(model, module, onnx=options)

    graph = onnx.load(model, load_external_data=False).graph
    heads, size = config["decoder"]["num_key_value_heads"], config["decoder"]["head_size"]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.input[-1].type.tensor_type.elem_type)
    empty = np.zeros((1, heads, args.cache_length, size), dtype)
    names = [each.name for each in graph.input]
    decoder = Decoder(module, names, empty, args.driver, windows=sliding_windows(graph))

    start = time.perf_counter()
    generated = [int(decoder(prompt)[-1].argmax())]
    first = time.perf_counter()
    most = min(args.tokens, args.cache_length - len(prompt))
    while len(generated) < most and generated[-1] not in np.ravel(config["eos_token_id"]):
        generated.append(int(decoder(generated[-1:])[-1].argmax()))
    rate = (len(generated) - 1) / (time.perf_counter() - first)
    print(tokenizer.decode(prompt + generated))
    print(f"[first token after {(first - start) * 1e3:.0f} ms, then {rate:.1f} tokens a second]")


if __name__ == "__main__":
    try:
        main()
    except hoistcheck.HoistcheckError as error:
        sys.exit(f"error: {error}")
