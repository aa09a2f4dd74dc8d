"""Names the nodes of an imported model on which iree-compile fails.

Each op is located by its node's name. The compiler stops at its first error, and a crash names no
node. So nodes are cut out of the model, their results becoming inputs, and the rest is compiled.
"""

import logging
import re
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hoistcheck.frontend.base import Source
from hoistcheck.frontend.refusals import Refusal, describe
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.walking import children, nested_ops
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.support.files import temporary_folder
from hoistcheck.support.processes import Finished
from hoistcheck.support.text import printable

SEARCH_SECONDS = 30

Attempt = Callable[[Path, float], Finished]
"""Compiles a module for the user's target, for at most so many seconds."""

_log = logging.getLogger(__name__)
_STRING = r'"((?:[^"\\]|\\.)*)"'
_ERROR = re.compile(rf"error: (?:loc\([a-z(\[]*{_STRING}.*?\): )?(.*)")
_UNCONVERTED = re.compile(r"failed to legalize operation '(torch[\w.]*)'")
_SHARED = ("torch.constant.", "torch.vtensor.literal", "torch.prim.ListConstruct")
"""Many nodes may share one of these ops, so its location does not tell which node failed."""
_LONGEST_LINE = 20_000
"""A diagnostic can hold a whole weight."""
_ABOUT_THE_MODEL = re.compile(r"^<unknown>:0: error|^Stack dump|error: loc\(", re.MULTILINE)
"""A located error or a crash, as opposed to a complaint about a flag."""
_TRIAL_SIZE = 64


class _OutOfTimeError(Exception):
    pass


def explain(source: Source, stderr: str, attempt: Attempt) -> str | None:
    """Says which nodes make the compiler fail or crash. The first is logged at once."""
    if not source.operators or not _ABOUT_THE_MODEL.search(stderr):
        return None
    refusals: list[Refusal] = []
    advice = ""
    with temporary_folder() as folder, suppress(_OutOfTimeError):
        search = _Search(source, attempt, folder, time.monotonic() + SEARCH_SECONDS)
        for name, cause in search.failures(_located(source.operators, stderr)):
            refusals.append(Refusal(f"node {name!r}", source.operators[name], cause))
            if len(refusals) == 1:
                _log.warning("%s", printable(f"node {name!r}: {cause}. Looking for others."))
                advice = search.advice()
        if not refusals:
            advice = search.advice()
    if refusals:
        return describe(refusals, advice)
    return f"{shorten(stderr)}\n{advice}" if advice else None


@dataclass
class _Search:
    source: Source
    attempt: Attempt
    folder: Path
    deadline: float

    def failures(self, failure: tuple[str, str] | None) -> Iterator[tuple[str, str]]:
        """Yields a node that fails and why, cuts out all those of its operator, and looks again."""
        operators, cut = self.source.operators, set[str]()
        with mlir_io.opened(self.source.path) as module:
            held = (name for op in children(_entry(module)) for name in _names_in(op))
            order = [name for name in dict.fromkeys(held) if name in operators]
        while True:
            if failure is not None:
                yield failure
                cut.update(name for name in order if operators[name] == operators[failure[0]])
            left = [name for name in order if name not in cut]
            if not left or not (ended := self._without(cut)).status:
                return
            failure = _located(left, ended.stderr.decode(errors="replace"))
            failure = failure or self._first_to_fail(left, cut, ended)

    def advice(self) -> str:
        """Advises fixed sizes, if the model fails without them and compiles with them."""
        source, names = self.source, self.source.dimensions
        if not names or not source.original:
            return ""
        sizes = {name: 1 if "batch" in name.lower() else _TRIAL_SIZE for name in names}
        options = replace(source.options, dims={**source.options.dims, **sizes})
        try:
            fixed = source.frontend.open(source.original, source.label, options, self.folder)
        except HoistcheckError:
            return ""
        if self._compile(fixed.path).status or not self._compile(source.path).status:
            return ""
        flags = shlex.join(word for name in names for word in ("--dim", f"{name}={sizes[name]}"))
        return printable(f"It compiles with fixed sizes, such as {flags}.")

    def _first_to_fail(
        self, names: Sequence[str], cut: set[str], ended: Finished
    ) -> tuple[str, str]:
        """Blames the last node of the shortest start of the model that fails."""
        works, fails = 0, len(names)
        while fails - works > 1:
            middle = (works + fails) // 2
            if (part := self._without(cut.union(names[middle:]))).status:
                fails, ended = middle, part
            else:
                works = middle
        return names[fails - 1], f"IREE {'fails' if 0 < ended.status < 128 else 'crashes'} on it"

    def _without(self, names: Collection[str]) -> Finished:
        part = self.folder / "part.mlirbc"
        with mlir_io.opened(self.source.path) as module:
            _cut(_entry(module), names)
            mlir_io.save(module, part)
        return self._compile(part)

    def _compile(self, module: Path) -> Finished:
        left = self.deadline - time.monotonic()
        if left <= 0 or (ended := self.attempt(module, left)).timed_out:
            raise _OutOfTimeError
        return ended


def _located(names: Collection[str], stderr: str) -> tuple[str, str] | None:
    errors = (_ERROR.search(line[:_LONGEST_LINE]) for line in stderr.splitlines())
    error = next(filter(None, errors), None)
    if error is None or not error[1]:
        return None
    name, unconverted = _unescape(error[1]), _UNCONVERTED.match(error[2])
    if name not in names or (unconverted and unconverted[1].startswith(_SHARED)):
        return None
    if unconverted:
        return name, "IREE lacks this form of it"
    cause = error[2].partition(" that was explicitly marked illegal")[0]
    return name, f"IREE fails on it ({cause[:200].rstrip('.: ')})"


def _unescape(text: str) -> str:
    """MLIR writes a quote, and each byte outside ASCII, as a backslash and two hex digits."""
    data = re.sub(
        rb"\\([0-9A-Fa-f]{2}|.)",
        lambda match: bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1],
        text.encode(errors="replace"),
    )
    return data.decode(errors="replace")


def _entry(module: mlir.Operation) -> mlir.Operation:
    return next(op for op in children(module) if "iree.reflection" in op.attributes)


def _is_tensor(value: mlir.Value) -> bool:
    return str(value.type).startswith(("tensor<", "!torch.vtensor<"))


def _names_in(op: mlir.Operation) -> list[str]:
    """Returns the nodes whose work on tensors an op does. A branch holds those of its arms."""
    return [
        each.location.name_str
        for each in (op, *nested_ops(op))
        if isinstance(each.location, mlir.NameLoc)
        and each.operands
        and any(map(_is_tensor, (*each.operands, *each.results)))
    ]


def _cut(function: mlir.Operation, names: Collection[str]) -> None:
    """Whatever is left unused is returned, or the compiler would drop it unseen."""
    block = function.regions[0].blocks[0]
    *ops, old_return = children(function)
    terminator = old_return.name
    old_return.erase()
    for op in reversed(ops):
        if any(name in names for name in _names_in(op)):
            for result in op.results:
                if any(True for _ in result.uses):
                    result.replace_all_uses_with(block.add_argument(result.type, function.location))
            op.erase()
    kept = (op for op in children(function) if op.operands)
    ends = [each for op in kept for each in op.results if _is_tensor(each) and not list(each.uses)]
    with mlir.InsertionPoint(block):
        mlir.Operation.create(terminator, operands=ends)
    types = [each.type for each in block.arguments], [each.type for each in ends]
    function.attributes["function_type"] = mlir.TypeAttr.get(mlir.FunctionType.get(*types))
    for name in ("arg_attrs", "res_attrs", "tied_operands"):
        if name in function.attributes:
            del function.attributes[name]
