"""The values that a function is called with: the user's, or generated from its signature.

Generated floats lie in [0, 1). Integers and booleans are 0 or 1, and each row starts with a 1.
So they serve as indices into a table, and as an attention mask that hides no whole row. The inputs
of a language model get values that suit their roles.
"""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.records import Function, Port
from hoistcheck.runtime import language
from hoistcheck.runtime.options import Input, Workload
from hoistcheck.runtime.sizes import Sizes, dimension_names, find_sizes
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

Array = NDArray[Any]
_Given = tuple[str | None, str, Array]
"""The input that a value is for, if it says; where it came from; and the value."""

_MAX_GENERATED_ELEMENTS = 1 << 30
_UNREADABLE = (ValueError, OSError, EOFError, MemoryError, SyntaxError, TokenError)


@dataclass(frozen=True)
class CallPlan:
    """A function, and all that is known of its inputs short of generating them."""

    function: Function
    shapes: tuple[tuple[int, ...], ...]
    given: dict[int, Array]
    """The user's values, by position."""
    context: int
    """The tokens that a language model's cache holds before the call."""
    assumed_sizes: bool
    notes: tuple[str, ...]

    @property
    def ports(self) -> tuple[Port, ...]:
        """The inputs, with their sizes filled in."""
        return tuple(
            replace(port, shape=shape, element=_element(port, self.given.get(index)))
            for index, (port, shape) in enumerate(
                zip(self.function.inputs, self.shapes, strict=True)
            )
        )

    @property
    def state_bytes(self) -> int:
        """The size of the inputs that a caller keeps between calls."""
        kept = ((p, elements.to_dtype(p.element or "")) for p in self.ports if language.is_state(p))
        return sum(prod(s or 0 for s in port.shape) * d.itemsize for port, d in kept if d)


@dataclass(frozen=True)
class Invocation(CallPlan):
    """A function and its arguments."""

    arrays: tuple[Array, ...]
    """One for each input. A scalar is an array of rank 0."""


def prepare_call(module: CompiledModule, workload: Workload) -> Invocation:
    """Chooses the function and makes its inputs. The same workload gives the same values."""
    plan = plan_call(module, workload)
    arrays = []
    for index, (port, shape) in enumerate(zip(plan.function.inputs, plan.shapes, strict=True)):
        label = f"input {port.name!r} of {plan.function.name} in {module.name}"
        if not _can_be_passed(port):
            raise InputError(
                f"{label} is not a scalar or a tensor of whole bytes, so it cannot be passed. "
                "Choose another --function, or pass --no-run."
            )
        random = np.random.default_rng([workload.seed, index])
        given = plan.given.get(index)
        arrays.append(
            _generate(port, shape, plan.context, random, label) if given is None else given
        )
    return Invocation(**vars(plan), arrays=tuple(arrays))


def plan_call(module: CompiledModule, workload: Workload) -> CallPlan:
    """Returns what `prepare_call` would pass, without generating it."""
    function = choose_function(module, workload.function)
    subject = f"{function.name} in {module.name}"
    require_dims((function, *module.functions), workload, module.name)
    notes: list[str] = []
    given, shapes = _given(function, workload, subject, notes)
    sizes = find_sizes(function, workload, shapes, workload.dynamic_size, subject)
    if assumed := not sizes.complete:
        notes.append(
            "Dynamic sizes were taken as 1. Set them with --dim, --shape or --dynamic-size."
        )
        sizes = find_sizes(function, workload, shapes, 1, subject)
    filled = tuple(tuple(size or 0 for size in shape) for shape in sizes.shapes)
    return CallPlan(function, filled, given, sizes.context, assumed, tuple(dict.fromkeys(notes)))


def asked_sizes(function: Function, workload: Workload, subject: str) -> Sizes:
    """Returns the sizes that a workload decides, and leaves the others open."""
    _, shapes = _given(function, workload, subject, [])
    return find_sizes(function, workload, shapes, workload.dynamic_size, subject)


def require_dims(functions: Sequence[Function], workload: Workload, label: str) -> None:
    """Refuses a dimension that none of a module's functions has."""
    known = [names for function in functions for names in dimension_names(function).values()]
    for name in workload.dims:
        if not any(name in names for names in known):
            choices = _listed(list(dict.fromkeys(names[0] for names in known)))
            hint = f"Choose from {choices}" if known else "Its sizes are fixed, so remove --dim"
            raise InputError(f"{label} has no dimension {name!r}. {hint}.")


def _given(
    function: Function, workload: Workload, subject: str, notes: list[str]
) -> tuple[dict[int, Array], dict[int, tuple[int, ...]]]:
    """Returns the values and the shapes that the user gave, by position."""
    names = [port.name for port in function.inputs]
    found = [item for one in workload.inputs for item in _arrays(one, names, notes)]
    arrays = {}
    for index, (source, array) in _assign(found, names, subject).items():
        if _can_be_passed(port := function.inputs[index]):
            problem = f"{source} does not fit input {port.name!r} of {subject}"
            arrays[index] = _fitted(array, port, problem)
    shapes = {_position(key, names, subject): tuple(s) for key, s in workload.shapes.items()}
    shapes |= {index: array.shape for index, array in arrays.items()}
    for index, shape in shapes.items():
        port = function.inputs[index]
        _check_shape(shape, port, f"the shape does not fit input {port.name!r} of {subject}")
    return arrays, shapes


def _element(port: Port, given: Array | None) -> str | None:
    """A module does not tell the type of an input that it never looks at."""
    if port.element or port.kind == "other":
        return port.element
    return (None if given is None else elements.from_dtype(given.dtype)) or "f32"


def _can_be_passed(port: Port) -> bool:
    return port.kind != "other" and not (port.element and elements.to_dtype(port.element) is None)


def entry_points(module: CompiledModule) -> list[Function]:
    """Returns a module's functions, without the asynchronous twins that torch gives them."""
    twins = {f"{function.name}$async" for function in module.functions}
    return [function for function in module.functions if function.name not in twins]


def choose_function(module: CompiledModule, name: str | None) -> Function:
    """Returns the function called `name`, or else the only one, or else `main`."""
    functions = {function.name: function for function in module.functions}
    plain = [function.name for function in entry_points(module)]
    if not functions:
        raise InputError(f"{module.name} exports no function. Pass --no-run.")
    chosen = name or (plain[0] if len(plain) == 1 else "main")
    if chosen not in functions:
        problem = f"no function {name!r}" if name else "several functions"
        raise InputError(
            f"{module.name} has {problem}. Choose one with --function: {_listed(plain)}."
        )
    return functions[chosen]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "") or "none"


def _position(key: str, names: Sequence[str], subject: str) -> int:
    if key in names:
        return names.index(key)
    match = re.fullmatch(r"(?:arr_|input)?([0-9]{1,9})", key)
    if match and int(match[1]) < len(names):
        return int(match[1])
    raise InputError(
        f"{subject} has no input {key!r}. Give a position from 0, or one of: {_listed(names)}."
    )


def _assign(
    found: Sequence[_Given], names: Sequence[str], subject: str
) -> dict[int, tuple[str, Array]]:
    """Returns the source and value of each input that was given."""
    given: dict[int, tuple[str, Array]] = {}
    for key, source, array in sorted(found, key=lambda item: item[0] is None):
        free = (index for index in range(len(names)) if index not in given)
        index = next(free, None) if key is None else _position(key, names, subject)
        if index is None:
            raise InputError(f"{subject} has {len(names)} inputs, so {source} is one too many.")
        if index in given:
            raise InputError(f"input {names[index]!r} of {subject} is given twice. Drop one.")
        given[index] = source, array
    return given


def _arrays(given: Input, names: Sequence[str], notes: list[str]) -> Iterator[_Given]:
    if not isinstance(given.source, Path):
        yield given.name, "the array", np.asarray(given.source)
        return
    loaded = _load(given.source)
    if not isinstance(loaded, dict):
        yield given.name, str(given.source), loaded
        return
    if given.name is not None and len(loaded) != 1:
        raise InputError(f"{given.source} holds {len(loaded)} arrays. Give it without a name.")
    # A module that has lost its inputs' names can only take the arrays in the file's order.
    nameless = all(name == f"input{index}" for index, name in enumerate(names))
    in_order = nameless and not all(re.fullmatch(r"(arr_|input)?[0-9]+", key) for key in loaded)
    if in_order and len(names) > 1 and given.name is None:
        order = _listed(list(loaded))
        notes.append(f"The module's inputs have no names, so arrays went in this order: {order}.")
    for key, array in loaded.items():
        yield given.name or (None if in_order else key), f"{key!r} in {given.source}", array


def _load(path: Path) -> Array | dict[str, Array]:
    if not read_head(path, "NumPy array").startswith((b"\x93NUMPY", b"PK")):
        raise InputError(f"{path} is not a .npy or .npz file. Write it with numpy.save.")
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {key: np.asarray(loaded[key]) for key in loaded.files}
    except (*_UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {str(error)[:100]}. Save it again.") from None


def _check_shape(shape: tuple[int, ...], port: Port, problem: str) -> None:
    fits = len(shape) == len(port.shape) and all(
        size >= 0 and wanted in (None, size) for size, wanted in zip(shape, port.shape, strict=True)
    )
    if port.element and not fits:
        found = "x".join(map(str, shape)) or "a scalar"
        raise InputError(f"{problem}: it is {found}, and the input is {port.type}.")


def _fitted(array: Array, port: Port, problem: str) -> Array:
    """Returns `array` in the input's type. Floats are rounded; any other change is an error."""
    _check_shape(array.shape, port, problem)
    wanted = elements.to_dtype(port.element or elements.from_dtype(array.dtype) or "f32")
    assert wanted is not None
    have = array.dtype
    if have == wanted:
        return array
    # NumPy saves bf16 and fp8 as plain bytes, and a signless input takes unsigned values as bits.
    is_bytes = have.kind == "V" and have.name.startswith("void") and not have.names
    is_unsigned = have.kind == "u" and (port.element or "").startswith("i") and wanted.kind == "i"
    if have.itemsize == wanted.itemsize and have.isnative and (is_bytes or is_unsigned):
        return array.view(wanted)
    if elements.from_dtype(have) and (have.kind != "c" or wanted.kind == "c"):
        with np.errstate(all="ignore"):
            result = array.astype(wanted)
        if wanted.kind in "iub" and np.array_equal(result, array):
            return result
        if wanted.kind not in "iub" and np.array_equal(np.isfinite(result), np.isfinite(array)):
            return result
    raise InputError(f"{problem}: its {have.name} values cannot be held in {port.element}.")


def _generate(
    port: Port, shape: tuple[int, ...], context: int, random: np.random.Generator, label: str
) -> Array:
    if prod(size or 1 for size in shape) > _MAX_GENERATED_ELEMENTS:
        raise InputError(f"{label} would have over 2^30 elements. Give a smaller --shape.")
    dtype = elements.to_dtype(port.element or "f32")
    assert dtype is not None
    if (valid := language.valid_values(port, shape, context, random)) is not None:
        return valid.astype(dtype, order="C")
    if port.limit and port.limit > 0 and dtype.kind in "iu":
        bound = min(port.limit, 1 << (8 * dtype.itemsize - 1))
        return np.asarray(random.integers(0, bound, shape)).astype(dtype)
    if dtype.kind not in "iub":
        return np.asarray(random.random(shape, np.float32)).astype(dtype)
    values = np.asarray(random.integers(0, 2, shape, np.int8))
    np.atleast_1d(values)[..., :1] = 1
    return values.astype(dtype)
