"""An experiment's file: a grid of models, policies, options and flags."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hoistcheck.policy import schema
from hoistcheck.policy.loading import load_policy, policy_from_table
from hoistcheck.support.errors import InputError
from hoistcheck.support.toml_schema import Table, read_table, suggest
from hoistcheck.tuning.records import Recipe

VERSION = 1

_MOST_POINTS = 1000
_VARIABLE = ("rules", "widen", "scratch-limit", "costs")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Text = Annotated[str, Field(pattern=r"^[^\x00]+$")]
_Texts = Annotated[tuple[_Text, ...], BeforeValidator(_listed)]


class ModelTable(Table):
    path: _Text
    name: str | None = None
    dims: dict[str, Annotated[int, Field(ge=1, strict=True)]] = Field(default_factory=dict)
    flags: _Texts = ()
    function: str | None = None
    inputs: _Texts = ()
    parameters: _Texts = ()


class ExperimentFile(Table):
    version: Literal[1]
    title: str | None = None
    baselines: _Texts = ()
    policies: Annotated[_Texts, Field(min_length=1)]
    model: Annotated[tuple[ModelTable, ...], BeforeValidator(_listed), Field(min_length=1)]
    vary: dict[str, Any] = Field(default_factory=dict)
    flags: dict[str, _Texts] = Field(default_factory=dict)


@dataclass(frozen=True)
class Grid:
    """Every recipe is tried on every model."""

    title: str
    models: tuple[ModelTable, ...]
    recipes: tuple[Recipe, ...]


def read_grid(path: Path) -> Grid:
    """Reads an experiment, and checks each of its policies before anything is compiled."""
    file = read_table(path, "grid of trials", ExperimentFile, VERSION)
    axes = dict(_axes(file.vary, (), path))
    flag_sets = file.flags or {"": ()}
    points = len(file.policies) * math.prod(map(len, axes.values())) + len(file.baselines)
    if (points := points * len(flag_sets)) > _MOST_POINTS:
        raise InputError(f"{path} has {points:,} points a model. Keep to {_MOST_POINTS:,}.")
    plain: list[tuple[str, tuple[Any, ...]]] = [(policy, ()) for policy in file.baselines]
    varied = product(file.policies, product(*axes.values()))
    recipes = [
        _recipe(path, policy, dict(zip(axes, values, strict=False)), name, flags)
        for (name, flags), (policy, values) in product(flag_sets.items(), [*plain, *varied])
    ]
    unique = {recipe.name: recipe for recipe in recipes}
    return Grid(file.title or path.stem, file.model, tuple(unique.values()))


def _axes(
    table: dict[str, Any], above: tuple[str, ...], path: Path
) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Yields each option's keys and values. A quoted "a.b" is taken as TOML's a.b."""
    for key, value in table.items():
        keys = (*above, *key.strip().lower().replace("_", "-").split("."))
        if keys[0] not in _VARIABLE:
            hint = suggest(keys[0], [*_VARIABLE]) or f" Use one of {', '.join(_VARIABLE)}."
            raise InputError(f"{path}: vary.{keys[0]} is not an option that can vary.{hint}")
        if isinstance(value, dict):
            yield from _axes(value, keys, path)
        elif value == [] or not all(isinstance(v, str | int | float) for v in _listed(value)):
            raise InputError(f"{path}: vary.{'.'.join(keys)} needs a list of plain values.")
        else:
            yield keys, _listed(value)


def _recipe(
    path: Path,
    policy: str,
    options: dict[tuple[str, ...], Any],
    flag_set: str,
    flags: tuple[str, ...],
) -> Recipe:
    table: dict[str, Any] = {"version": schema.VERSION, "extends": _located(policy, path)}
    words = [policy]
    for keys, value in options.items():
        inner = table
        for key in keys[:-1]:
            inner = inner.setdefault(key, {})
            if not isinstance(inner, dict):
                raise InputError(f"{path}: vary gives {key} both values and keys. Remove one.")
        inner[keys[-1]] = value
        words.append(_label(keys, value))
    if flags:
        table["flags"] = list(flags)
    name = ", ".join([*words, flag_set] if flag_set else words)
    policy_from_table(table, f"{path} ({name})")
    axes = {"policy": policy} | {".".join(keys): value for keys, value in options.items()}
    return Recipe(name, table, axes=axes | ({"flag_set": flag_set} if flag_set else {}))


def _located(policy: str, path: Path) -> str:
    """A policy's file is named from the experiment's folder."""
    try:
        is_built_in = not (beside := path.parent / policy).is_file()
        return load_policy(policy).name if is_built_in else str(beside.absolute())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _label(keys: tuple[str, ...], value: Any) -> str:
    if keys[-1] == "enabled":
        return f"{keys[-2]} {'on' if value else 'off'}"
    return f"{keys[-1]} {value if isinstance(value, str) else json.dumps(value)}"
