"""Compiles a language model from onnxruntime-genai's builder, and streams a completion.

    python examples/generate.py FOLDER "The capital of France is" [--tokens 40]

It needs the `tokenizers` package. The module is kept in the folder for the next run.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import hoistcheck

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path, help="what the builder wrote")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
args = parser.parse_args()

config = json.loads((args.folder / "genai_config.json").read_bytes())["model"]
model = args.folder / config["decoder"]["filename"]
module = model.with_suffix(".vmfb")
if not module.exists() or module.stat().st_mtime < model.stat().st_mtime:
    options = hoistcheck.OnnxOptions({"batch_size": 1}, cache_length=1024, last_token=True)
    hoistcheck.compile(model, module, onnx=options)

tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
sequence = hoistcheck.load(module).sequence()
tokens, shown = list(tokenizer.encode(args.prompt).ids), ""
for _ in range(args.tokens):
    tokens.append(int(sequence.feed(tokens[sequence.length :]).argmax()))
    if tokens[-1] in np.ravel(config["eos_token_id"]):
        break
    text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # Half a character waits.
    print(text[len(shown) :], end="", flush=True)
    shown = text
print()
