"""Versioned TOML files, read into pydantic models with every mistake reported at once."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hoistcheck.support.errors import InputError
from hoistcheck.support.files import check_version, read_text

_MOST_MISTAKES = 20
_Model = TypeVar("_Model", bound=BaseModel)


class Table(BaseModel):
    """A TOML table whose keys may be written in any case, with `-` or `_`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        folded = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
        if len(folded) < len(table):
            raise ValueError("two keys differ only in case, or in '-' and '_'. Remove one")
        return folded


def read_table(path: Path, kind: str, model: type[_Model], version: int) -> _Model:
    """Reads a file of some `kind`, such as "policy", whose newest format is `version`."""
    text = read_text(path, kind, limit=1 << 24)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML: {_syntax(error, text)}. Fix the {kind}.") from None
    return validate_table(table, str(path), model, version)


def validate_table(table: dict[str, Any], label: str, model: type[_Model], version: int) -> _Model:
    """Checks a table that messages call `label`."""
    found = next((value for key, value in table.items() if key.lower() == "version"), None)
    check_version(label, found, version)
    try:
        return model.model_validate(table)
    except ValidationError as error:
        mistakes = [_describe(each, model, version) for each in error.errors()[:_MOST_MISTAKES]]
        if len(mistakes) == 1:
            raise InputError(f"{label}: {mistakes[0]}") from None
        lines = "".join(f"\n  {mistake}" for mistake in mistakes)
        raise InputError(f"{label} has {error.error_count()} mistakes:{lines}") from None


def suggest(word: str, choices: list[str]) -> str:
    """Returns " Did you mean ...?" if one of `choices` is close to `word`, or else nothing."""
    close = difflib.get_close_matches(word, choices, 1)
    return f" Did you mean '{close[0]}'?" if close else ""


def _syntax(error: Exception, text: str) -> str:
    """Shows the line, as the cause may be a character that looks right, or cannot be seen."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    if not place:
        return str(error)
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    name = "" if character.isascii() else unicodedata.name(character, "").lower()
    return f"{error}, at a {name} in {line[:60]!r}" if name else f"{error}, in {line[:60]!r}"


def _describe(error: Any, model: type[BaseModel], version: int) -> str:
    path = error["loc"]
    where = "".join(f" {p + 1}" if isinstance(p, int) else f".{p}" for p in path).lstrip(".")
    where = where.replace("_", "-") or "the top level"
    if error["type"] == "extra_forbidden":
        for key in path[:-1]:
            if isinstance(key, str) and key in model.model_fields:
                model = next(_models(model.model_fields[key].annotation), model)
        keys = [key.replace("_", "-") for key in model.model_fields]
        hint = suggest(path[-1].replace("_", "-"), keys) or f" Use one of {', '.join(keys)}."
        return f"unknown key {where}.{hint}"
    if error["type"] == "missing":
        hint = f" Put `version = {version}` first." if where == "version" else ""
        return f"{where} is missing.{hint}"
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}."
    expected = {
        "model_type": "It should be a table",
        "tuple_type": "It should be a list, or tables in [[double brackets]]",
        "string_pattern_mismatch": "It should be one word, such as --name=value",
    }.get(error["type"], error["msg"].replace("Input should", "It should"))
    return f"{where} is {repr(error['input'])[:60]}. {expected}."


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
