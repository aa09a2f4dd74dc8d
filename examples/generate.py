"""Compiles a language model, and streams a completion.

    python examples/generate.py MODEL "The capital of France is" [--tokens 40]

MODEL is a .gguf file, which needs `transformers` for its tokenizer, or a folder from
onnxruntime-genai's builder, which needs `tokenizers`. The module is kept for the next run.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import hoistcheck

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", type=Path, help="a .gguf file, or what the builder wrote")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
args = parser.parse_args()

model = args.model
if model.is_dir():
    config = json.loads((model / "genai_config.json").read_bytes())["model"]
    model /= config["decoder"]["filename"]
module = model.with_suffix(".vmfb")
if not module.exists() or module.stat().st_mtime < model.stat().st_mtime:
    options = hoistcheck.OnnxOptions({"batch_size": 1}, cache_length=1024, last_token=True)
    hoistcheck.compile(model, module, onnx=options)

if args.model.is_dir():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    tokens, ends = list(tokenizer.encode(args.prompt).ids), config["eos_token_id"]
else:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.parent, gguf_file=model.name)
    tokens, ends = tokenizer.encode(args.prompt), tokenizer.eos_token_id

sequence, shown = hoistcheck.load(module).sequence(), ""
for _ in range(args.tokens):
    tokens.append(int(sequence.feed(tokens[sequence.length :]).argmax()))
    if tokens[-1] in np.ravel(ends):
        break
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # Half a character waits.
    print(text[len(shown) :], end="", flush=True)
    shown = text
print()
