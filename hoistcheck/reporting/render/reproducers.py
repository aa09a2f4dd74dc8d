"""A reproducer as a file to attach to a bug report, and what the terminal says of it."""

import textwrap
from pathlib import Path

from hoistcheck.analysis.records import Placement
from hoistcheck.reporting.model.reproducer import Reproducer
from hoistcheck.support.terminal import Screen, quote


def render_reproducer(reproducer: Reproducer, path: Path) -> str:
    """Returns the module under a comment that has the command and the bytes to expect."""
    lines = [
        *textwrap.wrap(f"{_fault(reproducer)} The data is made up.", 96),
        "",
        f"  {' '.join(map(quote, _command(reproducer, Path(path.name))))}",
        "",
        *textwrap.wrap(f"{_expected(reproducer)} {_how_to_see(reproducer)}", 96),
    ]
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + reproducer.text


def print_reproducer(reproducer: Reproducer, path: Path) -> None:
    screen = Screen()
    screen.line()
    screen.paragraph(f"{path} reproduces the growth of {reproducer.weight}.", "bold")
    screen.paragraph(_fault(reproducer))
    screen.command(_command(reproducer, path))
    screen.paragraph(_expected(reproducer))


def _command(reproducer: Reproducer, path: Path) -> list[str]:
    source = f"./{path}" if str(path).startswith(("-", "@")) else str(path)
    return ["iree-compile", source, *reproducer.build.flags, "-o", "reproducer.vmfb"]


def _fault(reproducer: Reproducer) -> str:
    chain = reproducer.chain
    when = "at load" if reproducer.placement is Placement.LOAD else "at compile time"
    place = "beside it" if reproducer.keeps_source else "in its place"
    return (
        f"From a weight of {chain.source_type}, IREE {reproducer.version} makes a value of "
        f"{chain.result_type} {when}, and keeps that {place}."
    )


def _expected(reproducer: Reproducer) -> str:
    build = reproducer.build
    parts = {
        "embedded": build.embedded_bytes,
        "in parameters": build.parameter_bytes,
        "made at load": build.load_bytes,
    }
    listed = ", ".join(f"{size:,} {kind}" for kind, size in parts.items() if size)
    how = "compiled, with its load read from the IR" if build.estimated else "compiled and run"
    return (
        f"Expect {build.constants_bytes:,} bytes of constants ({listed}) for "
        f"{build.weight_bytes:,} bytes of weights. That is what it gave when it was {how}."
    )


def _how_to_see(reproducer: Reproducer) -> str:
    if reproducer.placement is Placement.LOAD:
        return "With --compile-to=stream, an initializer shows the allocation."
    return "iree-dump-module lists the embedded data among the module's .rodata segments."
