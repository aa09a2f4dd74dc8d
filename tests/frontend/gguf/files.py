"""Writes small GGUF models with random weights, through the `gguf` package."""

import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

FLOATS = ("F32", "F16", "BF16")
HALVES = {
    # Where a block has its scale, and its minimum if it has one, as in ggml-common.h.
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
FORMATS = (*FLOATS, *HALVES)


def generator(name):
    """NumPy keeps this generator's numbers the same from release to release."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def random_tensor(name, shape, kind, deviation=1.0):
    """Returns a tensor as a file stores it. A block's codes are any bits at all."""
    random = generator(name)
    if kind in FLOATS:
        values = (random.standard_normal(shape) * deviation).astype(np.float32)
        return gguf.quantize(values, Type[kind])
    elements, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.randint(0, 256, (*shape[:-1], shape[-1] // elements, size), np.uint8)
    halves = random.uniform(0.5, 1, blocks.shape[:-1]) * random.choice([-1, 1], blocks.shape[:-1])

    def scaled(factor):
        for at in HALVES[kind]:
            own = halves * factor * (1 + at % 4)
            blocks[..., at : at + 2] = own.astype(np.float16)[..., None].view(np.uint8)
        return blocks.reshape(*shape[:-1], -1)

    spread = gguf.dequantize(scaled(1), Type[kind]).std(dtype=np.float64)
    return scaled(2.0 ** round(np.log2(deviation / spread)))


@dataclass
class Tiny:
    """A model to write. `tensors` and `keys` may be changed before that."""

    architecture: str = "llama"
    formats: tuple[str, ...] = ("F32",)
    """The matrices take these in turn, from the embedding on."""
    layers: int = 1
    width: int = 64
    hidden: int = 96
    heads: int = 4
    key_heads: int = 2
    head_size: int = 16
    vocabulary: int = 96
    tied: bool = False
    keys: dict = field(default_factory=dict)
    """Metadata, by its name after the architecture's."""

    def __post_init__(self):
        self.keys = {
            "block_count": self.layers,
            "context_length": 4096,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-3,
        } | self.keys
        self.tensors, self._matrices = {}, 0
        self.add_matrix("token_embd", self.vocabulary, self.width)
        for number in range(self.layers):
            self._add_layer(f"blk.{number}")
        self.add_vector("output_norm.weight", self.width)
        if not self.tied:
            self.add_matrix("output", self.vocabulary, self.width)

    def add_matrix(self, name, rows, columns, *, biased=False):
        kind = self.formats[self._matrices % len(self.formats)]
        self._matrices += 1
        data = random_tensor(name, (rows, columns), kind, columns**-0.5)
        self.tensors[f"{name}.weight"] = data, kind
        if biased:
            self.add_vector(f"{name}.bias", rows, -0.5, 0.5)

    def add_vector(self, name, length, low=0.5, high=2.0):
        self.tensors[name] = generator(name).uniform(low, high, length).astype(np.float32), "F32"

    def _add_layer(self, name):
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        projections = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        widenings = {"ffn_gate": self.hidden, "ffn_up": self.hidden}
        norms = {"attn_norm": self.width, "ffn_norm": self.width}
        if self.architecture == "phi3":
            projections, widenings = {"attn_qkv": queries + 2 * keys}, {"ffn_up": 2 * self.hidden}
        if self.architecture in ("qwen3", "gemma3"):
            norms |= {"attn_q_norm": self.head_size, "attn_k_norm": self.head_size}
        if self.architecture == "gemma3":
            norms |= {"post_attention_norm": self.width, "post_ffw_norm": self.width}
        for part, rows in projections.items():
            self.add_matrix(f"{name}.{part}", rows, self.width, biased=self.architecture == "qwen2")
        self.add_matrix(f"{name}.attn_output", self.width, queries)
        for part, rows in widenings.items():
            self.add_matrix(f"{name}.{part}", rows, self.width)
        self.add_matrix(f"{name}.ffn_down", self.width, self.hidden)
        for part, length in norms.items():
            self.add_vector(f"{name}.{part}.weight", length)

    def widened(self):
        """Makes every tensor F32, with the values that the `gguf` package reads from it."""
        for name, (data, kind) in self.tensors.items():
            self.tensors[name] = gguf.dequantize(data, Type[kind]), "F32"
        return self

    def write(self, path, others=None, **splitting):
        """Returns the file, or the first if it is split. `others` has keys by their whole names."""
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        writer.add_tokenizer_model("none")
        own = {f"{self.architecture}.{name}": value for name, value in self.keys.items()}
        for key, value in (own | (others or {})).items():
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def of_blocks(*formats, **settings):
    """Returns the smallest model whose rows are whole blocks of any format."""
    return Tiny(formats=formats, **{"width": 256, "hidden": 512, "head_size": 64} | settings)
