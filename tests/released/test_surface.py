"""Every name, parameter, attribute and flag that a release's manual showed is still there."""

import argparse
import inspect
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import pytest

import hoistcheck
from hoistcheck.cli import COMMANDS, compile_main, main


def offered():
    """Yields the lines of a surface.txt for this checkout."""
    for name in hoistcheck.__all__:
        yield f"name {name}"
        value = getattr(hoistcheck, name)
        own = [field.name for field in fields(value)] if is_dataclass(value) else []
        yield from (f"attribute {name}.{attribute}" for attribute in (*own, *dir(value)))
        for key, member in getattr(value, "__members__", {}).items():
            yield f"member {name}.{key}={member.value}"
        if is_dataclass(value) or inspect.isfunction(value):
            for position, parameter in enumerate(inspect.signature(value).parameters.values()):
                yield f"parameter {name} {parameter.name}"
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"parameter {name} {parameter.name} {position}"
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        import_module(f"hoistcheck.cli.{name}").add_arguments(parser)
        yield from (f"flag {name} {flag}" for flag in parser._option_string_actions)


@pytest.mark.parametrize(
    "surface", sorted(Path(__file__).parent.glob("*/surface.txt")), ids=lambda p: p.parent.name
)
def test_nothing_that_was_documented_is_gone(surface):
    promised = {line.strip() for line in surface.read_text().splitlines()}
    assert sorted(promised - set(offered())) == []


def test_the_entry_points_take_arguments():
    for entry in (main, compile_main):
        assert next(iter(inspect.signature(entry).parameters)) == "argv"


def test_errors_keep_their_exit_codes():
    errors = (hoistcheck.CheckError, hoistcheck.InputError, hoistcheck.ToolError)
    assert [error.status for error in errors] == [1, 2, 3]
    assert all(issubclass(error, hoistcheck.HoistcheckError) for error in errors)
