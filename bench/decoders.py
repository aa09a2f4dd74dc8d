"""Generated Llama-like decoders with 4-bit weights and a key/value cache, of any size.

The weights are random and go to external data as they are made, so a large one takes no memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_MICROSOFT = "com.microsoft"
_BLOCK = 32
_POSITIONS = 128


@dataclass(frozen=True)
class Config:
    """`attention` is one of the builder's operators, or is spelled out as by torch.onnx."""

    attention: Literal["GroupQueryAttention", "MultiHeadAttention", "torch"] = "GroupQueryAttention"
    layers: int = 2
    heads: int = 4
    key_heads: int = 2
    head_size: int = 16
    feed_forward: int = 96
    vocabulary: int = 160

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def write_decoder(path: Path, config: Config) -> Path:
    """Writes a model to `path`, and its weights beside it. The embedding is tied."""
    with path.with_name(f"{path.name}.data").open("wb") as data:
        graph = _Decoder(config, data).graph()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    path.write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )
    return path


class _Decoder:
    def __init__(self, config: Config, data: BinaryIO) -> None:
        self.config, self.data = config, data
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        turns = np.outer(range(_POSITIONS), 0.5 ** np.arange(config.head_size // 2))
        self.angles = [self.const(each(turns).astype(np.float32)) for each in (np.cos, np.sin)]

    def graph(self) -> onnx.GraphProto:
        config = self.config
        codes, scales = table = self.weight("embedding", config.width, config.vocabulary)
        rows = self.op("Reshape", codes, self.const([config.vocabulary, -1]))
        x = self.fused("GatherBlockQuantized", rows, "input_ids", scales, block_size=_BLOCK)
        normal = self.op("SimplifiedLayerNormalization", x, self.gain())
        caches = []
        for layer in range(config.layers):
            names = [f"{layer}.key", f"{layer}.value"]
            caches += names
            mixed = self.attention(normal, layer, names)
            update = self.linear(f"{layer}.output", mixed, config.width, config.width)
            normal, x = self.add_and_normalize(x, update)
            gate, up = (
                self.linear(f"{layer}.{name}", normal, config.width, config.feed_forward)
                for name in ("gate", "up")
            )
            hidden = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
            update = self.linear(f"{layer}.down", hidden, config.feed_forward, config.width)
            normal, x = self.add_and_normalize(x, update)
        self.product(normal, table, config.width, config.vocabulary)
        self.nodes[-1].output[0] = "logits"

        def port(name: str, dtype: int, *sizes: str | int) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, dtype, ["batch_size", *sizes])

        def cache(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            sizes = config.key_heads, length, config.head_size
            return [port(f"{prefix}.{name}", TensorProto.FLOAT, *sizes) for name in caches]

        inputs = [
            port("input_ids", TensorProto.INT64, "sequence_length"),
            port("attention_mask", TensorProto.INT64, "total_sequence_length"),
            *cache("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            port("logits", TensorProto.FLOAT, "sequence_length", config.vocabulary),
            *cache("present", "total_sequence_length"),
        ]
        return helper.make_graph(self.nodes, "main_graph", inputs, outputs, self.constants)

    def attention(self, x: str, layer: int, names: list[str]) -> str:
        config = self.config
        counts = config.heads, config.key_heads, config.key_heads
        new = [
            self.linear(f"{layer}.{name}", x, config.width, count * config.head_size)
            for name, count in zip(("query", "key", "value"), counts, strict=True)
        ]
        past = [f"past_key_values.{name}" for name in names]
        present = [f"present.{name}" for name in names]
        total = self.size("attention_mask", 1)
        if config.attention == "GroupQueryAttention":
            count = self.op("ReduceSum", "attention_mask", self.const([1]), keepdims=0)
            last = self.op("Sub", count, self.const(1))
            lengths = [self.op("Cast", each, to=TensorProto.INT32) for each in (last, total)]
            heads = {"num_heads": config.heads, "kv_num_heads": config.key_heads}
            inputs = *new, *past, *lengths, *self.angles
            return self.fused("GroupQueryAttention", *inputs, more=present, do_rotary=1, **heads)
        start = self.size(past[0], 2)
        end = self.op("Add", start, self.size(x, 1))
        rows = self.op("Range", start, end, self.const(1))
        offset = self.op("Unsqueeze", start, self.const([0]))
        new[:2] = (self.fused("RotaryEmbedding", v, offset, *self.angles) for v in new[:2])
        if config.attention == "MultiHeadAttention":
            mask = self.op("Cast", "attention_mask", to=TensorProto.INT32)
            inputs = *new, "", mask, "", *past
            options = {"num_heads": config.heads, "unidirectional": 1}
            return self.fused("MultiHeadAttention", *inputs, more=present, **options)
        return self.spelled_attention(new, past, present, rows, end)

    def spelled_attention(
        self, new: list[str], past: list[str], present: list[str], rows: str, end: str
    ) -> str:
        config, batch, length = self.config, self.size(new[0], 0), self.size(new[0], 1)
        split = self.shape(batch, length, -1, config.head_size)
        query, *appended = (
            self.op("Transpose", self.op("Reshape", each, split), perm=[0, 2, 1, 3]) for each in new
        )
        repeated = []
        for old, rest, name in zip(past, appended, present, strict=True):
            self.nodes.append(helper.make_node("Concat", [old, rest], [name], axis=-2))
            sizes = self.size(name, 2), self.size(name, 3)
            wanted = self.shape(batch, -1, config.heads // config.key_heads, *sizes)
            ones = self.op("Add", self.op("Mul", wanted, self.const(0)), self.const(1))
            wanted = self.op("Where", self.op("Equal", wanted, self.const(-1)), ones, wanted)
            copies = self.op("Expand", self.op("Unsqueeze", name, self.const([2])), wanted)
            repeated.append(self.op("Reshape", copies, self.shape(batch, config.heads, *sizes)))
        scores = self.op("MatMul", query, self.op("Transpose", repeated[0], perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, self.const(np.float32(config.head_size**-0.5)))
        columns = self.op("Range", self.const(0), end, self.const(1))
        earlier = self.op("LessOrEqual", columns, self.op("Unsqueeze", rows, self.const([1])))
        mask = self.op("Slice", "attention_mask", self.const([0]), self.shape(end), self.const([1]))
        mask = self.op("Unsqueeze", self.op("Cast", mask, to=TensorProto.BOOL), self.const([1, 2]))
        scores = self.op(
            "Where", self.op("And", earlier, mask), scores, self.const(np.float32(-1e9))
        )
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=-1), repeated[1])
        mixed = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, self.shape(batch, length, -1))

    def add_and_normalize(self, x: str, update: str) -> tuple[str, str]:
        total = f"sum{len(self.nodes)}"
        inputs = x, update, self.gain()
        return self.fused("SkipSimplifiedLayerNormalization", *inputs, more=["", "", total]), total

    def linear(self, name: str, x: str, inputs: int, outputs: int) -> str:
        return self.product(x, self.weight(name, inputs, outputs), inputs, outputs)

    def product(self, x: str, weight: tuple[str, str], inputs: int, outputs: int) -> str:
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": _BLOCK}
        return self.fused("MatMulNBits", x, *weight, **sizes)

    def weight(self, name: str, inputs: int, outputs: int) -> tuple[str, str]:
        blocks = outputs, inputs // _BLOCK
        codes = self.random.integers(0, 256, (*blocks, _BLOCK // 2), np.uint8)
        scales = (self.random.random(blocks, np.float32) - 0.5) / np.float32(np.sqrt(inputs))
        return self.external(f"{name}.codes", codes), self.external(f"{name}.scales", scales)

    def external(self, name: str, array: NDArray[Any]) -> str:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=dtype, dims=array.shape, data_location="EXTERNAL")
        place = {"location": Path(self.data.name).name, "offset": self.data.tell()}
        for key, value in (place | {"length": array.nbytes}).items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.constants.append(tensor)
        return name

    def gain(self) -> str:
        return self.const(self.random.uniform(0.5, 1.5, self.config.width).astype(np.float32))

    def size(self, value: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", value), self.const(axis))

    def shape(self, *sizes: str | int) -> str:
        scalars = (self.const(size) if isinstance(size, int) else size for size in sizes)
        return self.op(
            "Concat", *(self.op("Unsqueeze", s, self.const([0])) for s in scalars), axis=0
        )

    def const(self, elements: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(elements), name))
        return name

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def fused(self, op_type: str, *inputs: str, more: Sequence[str] = (), **attributes: Any) -> str:
        """Adds one of onnxruntime's operators, whose results after the first are called `more`."""
        name = self.op(op_type, *inputs, domain=_MICROSOFT, **attributes)
        self.nodes[-1].output.extend(more)
        return name
