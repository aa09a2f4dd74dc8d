"""CPUs as IREE spells them out, in its IR and in a compiled module's messages."""

import re
from dataclasses import dataclass

_CPU = re.compile(r'(?:\bcpu = "([^"]*)", )?\bcpu_features = "([^"]*)"')


@dataclass(frozen=True)
class Cpu:
    """What iree-compile resolved one CPU target to."""

    name: str
    features: str
    """LLVM's list, such as `+avx2,-avx512f`."""

    @property
    def enabled(self) -> tuple[str, ...]:
        return tuple(word[1:] for word in self.features.split(",") if word.startswith("+"))


def find_cpus(text: str) -> list[Cpu]:
    """Returns the CPU of each executable target that is printed in `text`."""
    return [Cpu(*found) for found in _CPU.findall(text)]
