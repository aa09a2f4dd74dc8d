"""How a model is read. Kept apart from the onnx package, which is slow to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hoistcheck.toolchain.targets import Target, TargetKind


@dataclass(frozen=True)
class OnnxOptions:
    """Options for ONNX input. Those about a language model also serve GGUF."""

    dims: Mapping[str, int] = field(default_factory=dict)
    """Sizes for named dimensions. The others stay dynamic."""
    prepare: bool = True
    """Whether to repair the model before it is imported."""
    lossy: bool = False
    """Whether repairs may change results by more than float rounding."""
    strict: bool = False
    """Whether stale shapes are an error rather than a warning."""
    cache_length: int | None = None
    """A fixed length for a language model's key/value cache, which calls then update in place."""
    last_token: bool = False
    """Whether a language model computes the logits of only the last token of each call."""
    target: Target = field(default=Target(TargetKind.GPU), repr=False, compare=False)
    """The device, which is set from the compiler's flags. An import for a CPU may hold kernels."""
    cache_type: str | None = None
    """For GGUF, `f16` halves the key/value cache and rounds what it holds. By default, `f32`."""

    def as_arguments(self) -> list[str]:
        """Returns the same options as command-line flags."""
        switches = {
            "--no-prepare": not self.prepare,
            "--lossy": self.lossy,
            "--strict": self.strict,
            "--last-token": self.last_token,
        }
        dims = [f"--dim={name}={size}" for name, size in self.dims.items()]
        cache = [] if self.cache_length is None else [f"--cache-length={self.cache_length}"]
        cache += [f"--cache-type={self.cache_type}"] if self.cache_type else []
        return dims + cache + [flag for flag, given in switches.items() if given]
