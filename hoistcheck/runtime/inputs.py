"""The values that a function is called with: the user's, or generated from its signature.

Generated floats lie in [0, 1). Integers and booleans are 0 or 1, and each row starts with a 1.
So they serve as indices into a table, and as an attention mask that hides no whole row. The inputs
of a language model get values that suit their roles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.records import Function, Port
from hoistcheck.calling import roles
from hoistcheck.calling.tensors import Array as Array
from hoistcheck.runtime import language
from hoistcheck.runtime.array_files import can_be_passed, check_shape, given_arrays, position_of
from hoistcheck.runtime.options import Workload
from hoistcheck.runtime.sizes import Sizes, dimension_names, find_sizes
from hoistcheck.support.errors import InputError
from hoistcheck.support.text import listed

_MAX_GENERATED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Guess:
    """The sizes of the dynamic dimensions that a workload leaves open."""

    size: int = 1
    batch: int = 1
    """That of the first of an input's several axes."""

    @property
    def note(self) -> str:
        """What a reader is told of it."""
        taken = f"Dynamic sizes were taken as {self.size}"
        taken += "" if self.size == self.batch else f", in a batch of {self.batch}"
        taken += "." if self == ONES else ", as the model does not accept 1."
        return f"{taken} Set them with --dim, --shape or --dynamic-size."


ONES = Guess()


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
        kept = ((p, elements.to_dtype(p.element or "")) for p in self.ports if roles.is_state(p))
        return sum(prod(s or 0 for s in port.shape) * d.itemsize for port, d in kept if d)


@dataclass(frozen=True)
class Invocation(CallPlan):
    """A function and its arguments."""

    arrays: tuple[Array, ...]
    """One for each input. A scalar is an array of rank 0."""


def prepare_call(module: CompiledModule, workload: Workload, guess: Guess = ONES) -> Invocation:
    """Chooses the function and makes its inputs. The same workload gives the same values."""
    plan = plan_call(module, workload, guess)
    arrays = []
    for index, (port, shape) in enumerate(zip(plan.function.inputs, plan.shapes, strict=True)):
        label = f"input {port.name!r} of {plan.function.name} in {module.name}"
        if not can_be_passed(port):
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


def plan_call(module: CompiledModule, workload: Workload, guess: Guess = ONES) -> CallPlan:
    """Returns what `prepare_call` would pass, without generating it."""
    function = choose_function(module, workload.function)
    subject = f"{function.name} in {module.name}"
    require_dims((function, *module.functions), workload, module.name)
    notes: list[str] = []
    given, shapes = _given(function, workload, subject, notes)
    sizes = find_sizes(function, workload, shapes, workload.dynamic_size, subject)
    if assumed := not sizes.complete:
        notes.append(guess.note)
        sizes = find_sizes(function, workload, shapes, guess.size, subject, guess.batch)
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
            choices = listed(list(dict.fromkeys(names[0] for names in known)))
            hint = f"Choose from {choices}" if known else "Its sizes are fixed, so remove --dim"
            raise InputError(f"{label} has no dimension {name!r}. {hint}.")


def _given(
    function: Function, workload: Workload, subject: str, notes: list[str]
) -> tuple[dict[int, Array], dict[int, tuple[int, ...]]]:
    """Returns the values and the shapes that the user gave, by position."""
    names = [port.name for port in function.inputs]
    arrays = given_arrays(function, workload.inputs, subject, notes)
    shapes = {position_of(key, names, subject): tuple(s) for key, s in workload.shapes.items()}
    shapes |= {index: array.shape for index, array in arrays.items()}
    for index, shape in shapes.items():
        port = function.inputs[index]
        check_shape(shape, port, f"the shape does not fit input {port.name!r} of {subject}")
    return arrays, shapes


def _element(port: Port, given: Array | None) -> str | None:
    """A module does not tell the type of an input that it never looks at."""
    if port.element or port.kind == "other":
        return port.element
    return (None if given is None else elements.from_dtype(given.dtype)) or "f32"


def choose_function(module: CompiledModule, name: str | None) -> Function:
    """Returns the function called `name`, or else the only one, or else `main`."""
    functions = {function.name: function for function in module.functions}
    plain = [function.name for function in module.entry_points]
    if not functions:
        raise InputError(f"{module.name} exports no function. Pass --no-run.")
    chosen = name or (plain[0] if len(plain) == 1 else "main")
    if chosen not in functions:
        problem = f"no function {name!r}" if name else "several functions"
        raise InputError(
            f"{module.name} has {problem}. Choose one with --function: {listed(plain)}."
        )
    return functions[chosen]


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
