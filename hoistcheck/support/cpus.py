"""CPUs as IREE spells them out, in its IR and in a compiled module's messages."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_CPU = re.compile(r'(?:\bcpu = "([^"]*)", )?\bcpu_features = "([^"]*)"')
DETECTED = {
    "x86_64": (
        *("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512vl"),
        *("avx512bw", "avx512dq", "avx512cd", "avx512vnni", "avx512bf16", "avx512fp16"),
        *("avx512ifma", "avx512vbmi", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq"),
        *("amx-tile", "amx-int8", "amx-bf16", "sse4a", "fma4", "xop"),
    ),
    "aarch64": (
        *("fp-armv8", "dotprod", "fullfp16", "fp16fml", "i8mm", "bf16", "lse", "lse128"),
        *("sve", "sve2", "sve2p1", "sve2-bitperm", "f32mm", "f64mm"),
        *("sme", "sme2", "sme2p1", "sme-f16f16", "sme-f64f64", "sme-i16i64"),
    ),
}
"""The features that IREE's runtime can detect. Every CPU in use has the first of its list."""

_FAMILIES = {"avx512": "AVX-512", "amx": "AMX", "sme": "SME", "sve": "SVE"}
_IMPLIES = {
    # x86-64
    "sse2": "sse",
    "sse3": "sse2",
    "ssse3": "sse3",
    "sse4.1": "ssse3",
    "sse4.2": "sse4.1",
    "sse4a": "sse3",
    "avx": "sse4.2",
    "fma4": "avx sse4a",
    "xop": "fma4",
    **dict.fromkeys(("avx2", "f16c", "fma", "vpclmulqdq"), "avx"),
    **dict.fromkeys(("avxifma", "avxneconvert", "avxvnni", "avxvnniint8", "avxvnniint16"), "avx2"),
    "vaes": "avx2",
    "avx512f": "avx2 fma f16c",
    **dict.fromkeys(("avx512bw", "avx512cd", "avx512dq", "avx512ifma", "avx512vl"), "avx512f"),
    **dict.fromkeys(("avx512vnni", "avx512vp2intersect", "avx512vpopcntdq"), "avx512f"),
    **dict.fromkeys(("avx512bf16", "avx512bitalg", "avx512fp16"), "avx512bw"),
    **dict.fromkeys(("avx512vbmi", "avx512vbmi2"), "avx512bw"),
    "avx10.1": "avx512bf16 avx512bitalg avx512cd avx512dq avx512fp16 avx512ifma avx512vbmi "
    "avx512vbmi2 avx512vl avx512vnni avx512vpopcntdq",
    "avx10.2": "avx10.1",
    **dict.fromkeys(("amx-bf16", "amx-complex", "amx-fp16", "amx-int8"), "amx-tile"),
    # 64-bit Arm. A version of the architecture brings the features that it makes mandatory.
    **dict.fromkeys(("neon", "fullfp16"), "fp-armv8"),
    **dict.fromkeys(("bf16", "dotprod", "i8mm", "rdm"), "neon"),
    "fp16fml": "fullfp16 neon",
    "lse128": "lse",
    "sve": "fullfp16",
    **dict.fromkeys(("f32mm", "f64mm", "sve2"), "sve"),
    **dict.fromkeys(("sve2-bitperm", "sve2p1"), "sve2"),
    "sme": "bf16 fullfp16",
    **dict.fromkeys(("sme2", "sme-f64f64", "sme-i16i64"), "sme"),
    **dict.fromkeys(("sme2p1", "sme-f16f16"), "sme2"),
    "v8.1a": "lse rdm",
    "v8.2a": "v8.1a",
    "v8.3a": "v8.2a",
    "v8.4a": "v8.3a dotprod",
    "v8.5a": "v8.4a",
    "v8.6a": "v8.5a bf16 i8mm",
    "v8.7a": "v8.6a",
    "v8.8a": "v8.7a",
    "v8.9a": "v8.8a",
    "v9a": "v8.5a",
    "v9.1a": "v8.6a v9a",
    "v9.2a": "v8.7a v9.1a",
    "v9.3a": "v8.8a v9.2a",
    "v9.4a": "v8.9a v9.3a",
    "v9.5a": "v9.4a",
    # RISC-V
    "zvfh": "zvfhmin",
}
"""What each feature implies directly, for those that kernels use or IREE's runtime can detect."""


@dataclass(frozen=True)
class Cpu:
    """What iree-compile resolved one CPU target to."""

    name: str
    features: str
    """LLVM's list, such as `+avx2,-avx512f`."""

    @property
    def enabled(self) -> tuple[str, ...]:
        """The features that are on in the end, as LLVM applies the list from left to right.

        Turning a feature on turns on all that it implies. Turning one off turns off all that
        imply it.
        """
        on: dict[str, None] = {}
        for word in map(str.strip, self.features.split(",")):
            if word.startswith("+"):
                on |= dict.fromkeys(_with_implied(word[1:]))
            elif word.startswith("-"):
                on = {name: None for name in on if word[1:] not in _with_implied(name)}
        return tuple(on)


def _with_implied(name: str) -> list[str]:
    direct = _IMPLIES.get(name, "").split()
    return [name, *(each for implied in direct for each in _with_implied(implied))]


def detectable(architecture: str, features: Collection[str]) -> list[str]:
    """Returns those of some features that the runtime can detect and that a CPU may lack."""
    return [name for name in DETECTED.get(architecture, ())[1:] if name in features]


def without_implied(features: Sequence[str]) -> list[str]:
    """Returns the fewest of some features that imply the rest."""
    implied = {each for name in features for each in _with_implied(name)[1:]}
    return [name for name in features if name not in implied]


def describe_features(names: Collection[str]) -> str:
    """Returns a few features in words, such as `AVX-512 (avx512f, avx512vl)`."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(_with_implied(name)), name)):
        family = next((word for start, word in _FAMILIES.items() if name.startswith(start)), name)
        groups.setdefault(family, []).append(name)
    words = []
    for family, own in groups.items():
        shown = own if len(own) <= 2 else [*own[:2], "..."]
        words.append(family if own == [family] else f"{family} ({', '.join(shown)})")
    return ", ".join(words)


def find_cpus(text: str) -> list[Cpu]:
    """Returns the CPU of each executable target that is printed in `text`."""
    return [Cpu(*found) for found in _CPU.findall(text)]
