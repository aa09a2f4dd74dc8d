"""The command line: picks a command, and turns failures into messages and exit codes.

A command is a module with `add_arguments(parser)` and `run(args) -> int`. If it sets
`TAKES_COMPILER_FLAGS`, every flag that it does not own arrives in `args.flags`. Modules import
heavy packages inside `run`, so that `--help` stays quick.
"""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from hoistcheck.support import claims
from hoistcheck.support.errors import HoistcheckError, ToolError
from hoistcheck.support.text import printable
from hoistcheck.version import __version__

COMMANDS = {
    "analyze": "list the values that IREE could hoist, and what happens to each",
    "explain": "show one weight's chain and each rule's verdict",
    "compile": "compile a model under a policy",
    "run": "call a compiled module with arrays from files",
    "measure": "measure the file, memory and latency of a compiled module",
    "report": "compile, verify and measure policies side by side",
    "diff": "show what changed between two reports or modules",
    "check": "hold a model, a report or a module to size budgets",
    "tune": "find the fastest policy that fits a budget, by measuring",
    "experiment": "measure a grid of models, policies, options and flags",
    "cache": "show or clear the cache that tune and experiment keep",
    "prepare": "repair an ONNX model for IREE, without compiling it",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `hoistcheck`."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hoistcheck",
        description="Keeps quantized weights compact when IREE compiles them.",
    )
    parser.add_argument("--version", action="version", version=f"hoistcheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command
    from hoistcheck.cli.arguments import parse_command

    command = import_module(f"hoistcheck.cli.{name}")
    return _guarded(lambda: command.run(parse_command(command, f"hoistcheck {name}", words[1:])))


def compile_main(argv: Sequence[str] | None = None) -> int:
    """Runs `hoistcheck-compile`, which like iree-compile adds no target and prints no progress."""
    from hoistcheck.cli.arguments import parse_command
    from hoistcheck.toolchain.compiler import Compiler

    words = sys.argv[1:] if argv is None else argv
    command = import_module("hoistcheck.cli.compile")

    def action() -> int:
        try:
            args = parse_command(command, "hoistcheck-compile", words)
        except SystemExit as ended:
            # A build may search --help for the compiler's flags.
            if not ended.code:
                print(f"\n{Compiler.find().ask('--help')}", end="")
            raise
        return int(command.run(args, drop_in=True))

    return _guarded(action, logging.WARNING)


class _Once(logging.Filter):
    """Drops a message that was already given, as each policy of a report would repeat it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + _printable_lines(record.getMessage())


def _printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))


def _guarded(action: Callable[[], int], level: int = logging.INFO) -> int:
    """Runs a command with progress on stderr. Signals unwind the stack, so clean-up runs."""
    logger = logging.getLogger("hoistcheck")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handler.addFilter(_Once())
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with claims.tracking():
            status = action()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HoistcheckError, OSError) as error:
        print(f"error: {_printable_lines(str(error))}", file=sys.stderr)
        return error.status if isinstance(error, HoistcheckError) else ToolError.status
    finally:
        signal.signal(signal.SIGTERM, previous)
        logger.removeHandler(handler)
        logger.propagate = True
