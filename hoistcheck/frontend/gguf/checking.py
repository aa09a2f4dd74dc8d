"""Holds a file to what the decoder can do, and names all that it cannot at once."""

import re
from collections.abc import Iterator, Sequence

from hoistcheck.frontend.gguf import rotary
from hoistcheck.frontend.gguf.architectures import ARCHITECTURES
from hoistcheck.frontend.gguf.formats import FORMATS, type_name
from hoistcheck.frontend.gguf.metadata import Metadata
from hoistcheck.frontend.gguf.reading import Model
from hoistcheck.frontend.gguf.settings import Settings, read_settings, tensor_shapes
from hoistcheck.support.errors import InputError
from hoistcheck.support.text import listed

_LONGEST_NAME = 64
_FACTORS = rotary.FACTORS, rotary.SHORT_FACTORS, rotary.LONG_FACTORS


def checked_settings(model: Model, cache_length: int | None) -> Settings:
    """Raises InputError unless the decoder gives what the file means."""
    name = model.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise InputError(
            f"{model.label} names no architecture, so it holds weights but no graph. "
            "--parameters takes this file as the weights of a module that has none of its own."
        )
    faults = list(_format_faults(model))
    advice = [f"The formats are {', '.join(each.name for each in FORMATS.values())}."] * bool(
        faults
    )
    if name not in ARCHITECTURES:
        faults.insert(0, f"the architecture {_shown(name)}")
        advice.insert(0, f"The architectures are {', '.join(ARCHITECTURES)}.")
        raise _refusal(model, faults, advice)
    keys = Metadata(model.metadata, name)
    settings = read_settings(model, ARCHITECTURES[name], keys, cache_length)
    faults += keys.faults
    faults += [f"{each}, which may change the arithmetic" for each in keys.unread()]
    faults += _tensor_faults(model, settings, knows_sizes=not keys.faults)
    if faults:
        raise _refusal(model, faults, advice)
    return settings


def _format_faults(model: Model) -> Iterator[str]:
    unknown: dict[int, list[str]] = {}
    for tensor in model.tensors.values():
        if tensor.code not in FORMATS:
            unknown.setdefault(tensor.code, []).append(tensor.key)
    for code, (first, *others) in unknown.items():
        more = f" and {len(others)} more" if others else ""
        yield f"the format {type_name(code)}, in {_shown(first)}{more}"


def _tensor_faults(model: Model, settings: Settings, *, knows_sizes: bool) -> Iterator[str]:
    shapes, given = tensor_shapes(model, settings), model.tensors
    known = set(shapes) if knows_sizes else set(map(_in_any_layer, shapes))
    names = [name for name in given if (name if knows_sizes else _in_any_layer(name)) not in known]
    if names:
        yield f"tensors that this architecture does not have: {listed(map(_shown, names))}"
    if not knows_sizes:
        return
    if missing := [name for name in shapes if name not in given]:
        yield f"missing tensors: {listed(missing)}"
    misfits = []
    for name, tensor in given.items():
        wanted, found = shapes.get(name), FORMATS.get(tensor.code)
        if wanted and tensor.shape != wanted:
            misfits.append(f"{name} is {list(tensor.shape)} where {list(wanted)} is needed")
        elif wanted and found and wanted[-1] % found.block_size:
            misfits.append(f"{name} has rows of {wanted[-1]}, not whole blocks of {found.name}")
        elif name in _FACTORS and found and found.block_size > 1:
            misfits.append(f"{name} is quantized")
    if misfits:
        yield f"tensors that do not fit: {listed(misfits, '; ')}"


def _in_any_layer(name: str) -> str:
    return re.sub(r"^blk\.\d+", "blk", name)


def _shown(name: str) -> str:
    """A damaged name may be long, and hold anything."""
    return repr(name[:_LONGEST_NAME])


def _refusal(model: Model, faults: Sequence[str], advice: Sequence[str]) -> InputError:
    way_out = " ".join([*advice, "Get another GGUF file of the model, or export it to ONNX."])
    lines = [f"{model.label} cannot be compiled, because of:", *(f"  {each}" for each in faults)]
    return InputError("\n".join([*lines, way_out]))
