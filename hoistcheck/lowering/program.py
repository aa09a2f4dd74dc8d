"""The MLIR module that is being written, as text: its functions, blocks, sizes and checks.

A block has two parts. The head holds what the host computes and checks, and the body the ops on
tensors. All of the head comes first, so that no dispatch runs on sizes that fail a check, and so
that IREE can schedule the body as one run of dispatches.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import Any, TypeVar

from hoistcheck.lowering import sizes
from hoistcheck.lowering.constants import Constants
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.sizes import Atom, Facts, Size, Symbol

T = TypeVar("T")

_PLAIN = frozenset(b" ',.:/_-+*()[]<>=")


@dataclass(frozen=True)
class Check:
    """A condition on sizes, and what a call that breaks it is told."""

    condition: Size
    message: str


@dataclass
class Block:
    """A function's body, a branch or a loop's body."""

    outer: "Block | None" = None
    facts: Facts = field(default_factory=Facts)
    lines: list[str] = field(default_factory=list)
    head: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    made: dict[Hashable, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    unproved: list[tuple[Size, Size]] = field(default_factory=list)
    """Pairs of sizes whose ops would be written otherwise if they were known to be equal."""
    faults: list[str] = field(default_factory=list)
    """The messages of the checks on values that the host has yet to hear of."""
    fault_code: str = ""
    """The tensor that says which of those failed."""

    def cut(self) -> None:
        """Lets the head of what follows use the results of the body so far."""
        self.lines += self.head + self.body
        self.head, self.body = [], []

    def text(self) -> str:
        return "\n".join([*self.lines, *self.head, *self.body])

    def find(self, key: Hashable) -> Any:
        if key in self.made or not self.outer:
            return self.made.get(key)
        return self.outer.find(key)


class Program:
    """One module."""

    def __init__(self, foresight: Mapping[Hashable, list[Check]]) -> None:
        self.constants = Constants()
        self.definitions: dict[Hashable, str] = {}
        """The module's functions, globals and executables."""
        self.block = Block()
        self.preamble = Block()
        """The constants at the start of the current function."""
        self.layer = ""
        """The name that new ops get as their location."""
        self.subject = ""
        """What messages call the current operator, such as `node 'head'`."""
        self.namesakes: dict[Atom, Size] = {}
        """For a size of an input, the first that the model gives the same name."""
        self.foresight = foresight
        """The checks on the inputs' sizes in each block, as an earlier writing found them."""
        self.hindsight: dict[Hashable, list[Check]] = {}
        """The same, of this writing."""
        self.could_improve = False
        """Whether a later check has made one of the `unproved` pairs equal."""
        self.has_doubles = False
        self.is_for_cpu = False
        """Whether procedures may use a CPU's vectors."""
        self._locations: dict[str, str] = {}
        self._symbols: dict[Atom, str] = {}
        self._serials = count()

    def fresh(self) -> str:
        return f"%{next(self._serials)}"

    def location(self, name: str | None = None) -> str:
        name = self.layer if name is None else name
        return f"loc({self._locations.setdefault(name, f'#at{len(self._locations)}')})"

    def emit(self, text: str, results: int = 1) -> list[str]:
        """Appends an op on tensors, and returns its results."""
        names = [self.fresh() for _ in range(results)]
        assigned = f"{', '.join(names)} = " if names else ""
        self.block.body.append(f"{assigned}{text} {self.location()}")
        return names

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns a value that is made only if this block cannot see it yet."""
        found: T | None = self.block.find(key)
        if found is None:
            found = self.block.made[key] = make()
        return found

    def on_host(self, text: str) -> str:
        """Returns the result of an op on scalars, which has no effect."""

        def make() -> str:
            self.block.head.append(f"{(name := self.fresh())} = {text} {self.location()}")
            return name

        return self.once(text, make)

    def bind(self, symbol: Size, value: str) -> None:
        """Gives a new symbol its value, an index."""
        (atom,) = sizes.symbols_in(symbol)
        self._symbols[atom] = value

    def index(self, size: Size) -> str:
        """Returns a size as a value of the host."""
        return self._index(sizes.resolved(size))

    def truth(self, condition: Size) -> str:
        return self._compare("ne", self._index(condition))

    def require(self, condition: Size, cause: str) -> None:
        """Fails the call unless a condition holds. Raises MisfitError if it never does."""
        condition = sizes.resolved(condition)
        if condition == 0:
            raise MisfitError(cause)
        self.check(Check(condition, f"the sizes do not fit together at {self.subject}: {cause}"))

    def check(self, check: Check) -> None:
        if check.condition != 1 and not self.block.find(("holds", check.condition)):
            holds, message = self.truth(check.condition), quoted(check.message)
            self.block.made["holds", check.condition] = holds
            self.block.head.append(f"cf.assert {holds}, {message} {self.location()}")
            self.block.checks.append(check)
            self.block.facts.learn(check.condition)

    def foresee(self, key: Hashable) -> None:
        """Starts a block with all the checks that it is known to make."""
        for check in self.foresight.get(key, ()):
            self.check(check)

    def look_back(self, key: Hashable) -> None:
        """Ends a block, keeping its checks for another writing."""
        block = self.block
        self.hindsight[key] = [c for c in block.checks if not sizes.depends_on_values(c.condition)]
        self.could_improve |= any(
            sizes.resolved(size) == sizes.resolved(wanted) for size, wanted in block.unproved
        )

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Within this context, ops go to another block."""
        outer, self.block = self.block, block
        try:
            with sizes.knowing(block.facts):
                yield block
        finally:
            self.block = outer

    def nested(self) -> Block:
        return Block(self.block, Facts(self.block.facts))

    def text(self) -> str:
        aliases = (f"{alias} = loc({quoted(name)})" for name, alias in self._locations.items())
        return "\n".join([*aliases, "module {", *self.definitions.values(), "} loc(unknown)"])

    def _index(self, size: Size) -> str:
        if isinstance(size, int):
            return self.on_host(f"arith.constant {size} : index")
        return self.once(size, lambda: self._sum(size))

    def _sum(self, size: sizes.Expression) -> str:
        common, atoms = sizes.factors(size)
        if common != 1:
            rest = sizes.product(map(sizes.of, atoms))
            return self._binary("muli", self._index(rest), self._index(common))
        if len(size.terms) == 1 and not size.constant:
            return self._joined("muli", list(map(self._atom, atoms)))
        parts = [self._index(sizes.Expression((term,))) for term in size.terms]
        return self._joined("addi", parts + [self._index(size.constant)] * bool(size.constant))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        first, *others = map(self._index, atom.operands)
        match atom.verb:
            case "sum":
                return first
            case "min":
                return self._binary("minsi", first, others[0])
            case "select":
                condition = self._compare("ne", first)
                return self.on_host(f"arith.select {condition}, {', '.join(others)} : index")
            case "floor":
                # The check that the divisor is positive may come later.
                divisor = self._binary("maxsi", others[0], self._index(1))
                rest = self._binary("remsi", first, divisor)
                below = self._as_index(self._compare("slt", rest))
                return self._binary("subi", self._binary("divsi", first, divisor), below)
        return self._as_index(self._compare("eq" if atom.verb == "zero" else "sge", first))

    def _as_index(self, truth: str) -> str:
        return self.on_host(f"arith.select {truth}, {self._index(1)}, {self._index(0)} : index")

    def _compare(self, predicate: str, value: str) -> str:
        return self.on_host(f"arith.cmpi {predicate}, {value}, {self._index(0)} : index")

    def _binary(self, verb: str, left: str, right: str) -> str:
        return self.on_host(f"arith.{verb} {left}, {right} : index")

    def _joined(self, verb: str, values: Sequence[str]) -> str:
        return reduce(lambda left, right: self._binary(verb, left, right), values)


_program: ContextVar[Program] = ContextVar("program")


def current() -> Program:
    return _program.get()


@contextmanager
def writing(foresight: Mapping[Hashable, list[Check]] = {}) -> Iterator[Program]:
    """Within this context, the functions of this package add to a new module."""
    token = _program.set(Program(foresight))
    try:
        yield current()
    finally:
        _program.reset(token)


def require(condition: Size, cause: str) -> None:
    current().require(condition, cause)


def require_equal(first: Size, second: Size) -> Size:
    """Requires two sizes to be equal, and returns that size."""
    first, second = sizes.resolved(first), sizes.resolved(second)
    if first != second:
        require(sizes.equal(first, second), f"{first} must equal {second}")
    return second if isinstance(second, int) else sizes.resolved(first)


def require_at_least(size: Size, least: Size) -> None:
    size, least = sizes.resolved(size), sizes.resolved(least)
    if (condition := sizes.at_least(size, least)) != 1:
        require(condition, f"{size} must be at least {least}")


def quoted(text: str) -> str:
    """Returns an MLIR string. Other bytes go in hexadecimal, so no name is read as code."""
    characters = (
        chr(byte) if bytes([byte]).isalnum() or byte in _PLAIN else f"\\{byte:02X}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'
