"""The whole import of a GGUF model, which runs in a child process.

The module has the ports of a decoder from ONNX, so that the same callers serve both.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hoistcheck.artifacts.interface import ATTRIBUTE, Interface, PortInfo, build_interface
from hoistcheck.frontend.gguf.attention import Attention
from hoistcheck.frontend.gguf.checking import checked_settings
from hoistcheck.frontend.gguf.decoder import Decoder
from hoistcheck.frontend.gguf.reading import Model
from hoistcheck.frontend.gguf.settings import Settings
from hoistcheck.frontend.gguf.weights import Weights
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.lowering import control, readback, saving, sizes
from hoistcheck.lowering.elements import element_of
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import Check, current, require, require_equal, writing
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import LARGEST_SIZE, Tensor
from hoistcheck.support.errors import InputError

_FUNCTION = "main"
_CACHE_TYPES = {"f32": "float32", "f16": "float16"}
_BATCH, _NEW, _PAST, _TOTAL = (
    "batch_size",
    "sequence_length",
    "past_sequence_length",
    "total_sequence_length",
)


def import_model(
    model: Model, options: OnnxOptions, output: Path
) -> tuple[Interface, tuple[str, ...]]:
    """Writes a model to `output` as MLIR bytecode. Returns its ports, and what to warn of."""
    _check_options(model.label, options)
    settings = checked_settings(model, options.cache_length)
    interface, weights = _interface(settings, options), Weights(model, output.parent)
    with writing() as program, control.function(_FUNCTION, _ports(interface)) as function:
        program.layer, program.subject = "inputs", "the model"
        tokens, mask, *caches = function.arguments
        try:
            start = _checked_start(settings, options.cache_length, tokens, mask, caches)
        except MisfitError as error:
            raise InputError(f"{model.label} cannot have those sizes: {error}.") from None
        in_place = options.cache_length is not None
        attention = Attention(settings, options.target, start, tokens.shape[1], in_place)
        function.results = Decoder(settings, weights, attention).run(tokens, caches)
    saving.save(program, output, {_FUNCTION: {ATTRIBUTE: interface.to_text()}})
    return interface, settings.warnings


def _check_options(label: str, options: OnnxOptions) -> None:
    if options.cache_type not in (None, *_CACHE_TYPES):
        raise InputError(f"{label} cannot have a cache of {options.cache_type!r}. Give f32 or f16.")
    for name, size in options.dims.items():
        if name != _NEW and (name, size) != (_BATCH, 1):
            raise InputError(
                f"{label} cannot have {name}={size}. It takes one sequence, and --dim can fix only "
                f"{_NEW}, the tokens of a call. --cache-length fixes the cache."
            )
    for length in (options.cache_length, options.dims.get(_NEW)):
        if length is not None and not 0 < length <= LARGEST_SIZE:
            raise InputError(f"{label} needs a length from 1 to {LARGEST_SIZE:,}, not {length:,}.")


def _interface(settings: Settings, options: OnnxOptions) -> Interface:
    fixed: Mapping[str, int | None] = {_BATCH: 1, _NEW: options.dims.get(_NEW)}

    def port(name: str, dtype: str, *axes: str | int, limit: int | None = None) -> PortInfo:
        dims = tuple(axis if isinstance(axis, str) else None for axis in axes)
        shape = tuple(fixed.get(axis) if isinstance(axis, str) else axis for axis in axes)
        return PortInfo(name, dims, limit=limit, dtype=dtype, shape=shape)

    def caches(stem: str, length: str) -> list[PortInfo]:
        axes = _BATCH, settings.key_heads, options.cache_length or length, settings.head_size
        return [
            port(f"{stem}.{number}.{kind}", _CACHE_TYPES[options.cache_type or "f32"], *axes)
            for number in range(len(settings.layers))
            for kind in ("key", "value")
        ]

    inputs = [
        port("input_ids", "int64", _BATCH, _NEW, limit=settings.vocabulary),
        port("attention_mask", "int64", _BATCH, _TOTAL),
        *caches("past_key_values", _PAST),
    ]
    outputs = [
        port("logits", "float32", _BATCH, 1, settings.vocabulary),
        *caches("present", _TOTAL),
    ]
    return build_interface(inputs, outputs, options.cache_length, last_token=True)


def _ports(interface: Interface) -> list[control.Port]:
    updated = {each.updates for each in interface.outputs} if interface.max_context else set()
    return [
        control.Port(
            element_of(port.dtype),
            tuple(
                size or sizes.new_symbol(f"axis {axis} of {port.name!r}", is_input=True)
                for axis, size in enumerate(port.shape or ())
            ),
            is_consumed=port.name in updated,
        )
        for port in interface.inputs
    ]


def _checked_start(
    settings: Settings, room: int | None, tokens: Tensor, mask: Tensor, caches: Sequence[Tensor]
) -> Size:
    """Returns how many tokens precede the call's own. The mask has a column for each of both."""
    length, total = tokens.shape[1], mask.shape[1]
    require(sizes.at_least(length, 1), "input_ids has no token")
    require(sizes.at_least(total, length), "attention_mask is shorter than the new tokens")
    if room:
        cause = f"the context is longer than the cache's {room} positions"
        for count in (length, total):
            require(sizes.at_least(room, count), f"{cause}. Compile with a larger --cache-length")
    else:
        for cache in caches:
            require_equal(cache.shape[2] + length, total)
    for longest in {layer.rotary.longest for layer in settings.layers} - {None}:
        message = (
            f"past {longest} tokens, the model has other rotary factors. "
            "Compile with a larger --cache-length than that"
        )
        current().check(Check(sizes.at_least(longest or 0, total), message))
    cause = "attention_mask must be all ones, as a sequence has no padding"
    readback.require_each(lambda each: each.differs(0), mask, cause=cause)
    return total - length
