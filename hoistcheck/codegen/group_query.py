"""Causal attention over a cache, where several query heads share their keys, as a function in MLIR.

A front end asks for it by `group_query_attention`. One dispatch rotates the new queries and keys
and appends to the cache, and the kernel of attention.py then reads that.

Each batch entry has a length of its own. A call whose new tokens are the whole context takes them
to be padded on the right. Any other call appends them where the entry's cache ends. The lengths and
positions are data, so the host cannot check them. A wrong one moves no read or write outside its
tensor, and makes the entry's results NaN.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hoistcheck.codegen.attention import DOT, MEAN, Attention, attention_schedule
from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.codegen.cursor import Cursor
from hoistcheck.codegen.driver import Product
from hoistcheck.codegen.executable import GROUP, Executable, make_executable, render
from hoistcheck.codegen.instruction_sets import PORTABLE, InstructionSet, instruction_set_for
from hoistcheck.codegen.instructions import FMA
from hoistcheck.codegen.staging import InPlace
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Axis, Index, Size, Symbol, product
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Constant,
    Load,
    Position,
    Term,
    arith,
    compare,
    resize,
)
from hoistcheck.toolchain.targets import Target

_TOKENS_PER_GROUP = 64
_SIZES = ("batch", "length", "total", "past_room", "room", "angles")


@dataclass(frozen=True)
class TensorType:
    """A type that prints as MLIR writes it. A dynamic size is None."""

    element: str
    sizes: tuple[int | None, ...]

    def __str__(self) -> str:
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.sizes)
        return f"tensor<{sizes}{self.element}>"


@dataclass(frozen=True, kw_only=True)
class GroupQuery:
    """One layer's attention. The function takes its `inputs` in their order.

    | input | sizes | |
    |---|---|---|
    | query | batch, length, query_heads * head_size | without `key`, the keys and values follow |
    | key, value | batch, length, key_heads * head_size | optional |
    | past_keys, past_values | batch, key_heads, room, head_size | of any float type, as all are |
    | lasts | batch | integers: each entry's length after the call, less 1 |
    | context | ..., total | only its last size is read: the longest of those lengths |
    | cos, sin | angles, pairs | optional: the rotation of a head's first `pairs` pairs |
    | positions | batch, length | optional integers: the rows of cos and sin |
    | sinks | query_heads | optional: the score of a key that has no value |
    """

    inputs: Mapping[str, TensorType]
    query_heads: int
    key_heads: int
    head_size: int
    scale: float
    softcap: float = 0
    window: int = 0
    """How many keys a query sees, if not all the earlier ones."""
    interleaved: bool = False
    """Whether a rotated pair is two neighbours, rather than one of each half."""
    in_place: bool = False
    """Whether the caches are written where they lie. Otherwise they grow to `total`."""

    @property
    def results(self) -> tuple[TensorType, TensorType, TensorType]:
        """The types of the result, the keys and the values."""
        query = self.inputs["query"]
        keys, values = self.inputs["past_keys"], self.inputs["past_values"]
        if not self.in_place:
            sizes = *keys.sizes[:2], None, keys.sizes[3]
            keys, values = TensorType(keys.element, sizes), TensorType(values.element, sizes)
        width = self.query_heads * self.head_size
        return TensorType(query.element, (*query.sizes[:2], width)), keys, values


def group_query_attention(form: GroupQuery, target: Target) -> str:
    """Returns two executables for a CPU, and then `util.func private @self`, which calls them.

    Each symbol starts with `@self`, so replacing that text makes them unique. A call whose sizes do
    not fit together fails.
    """
    isa, tensors = instruction_set_for(target) or PORTABLE, _Tensors(form)
    return render(
        "group_query",
        form=form,
        append=_Append(tensors, isa).executable(),
        attend=_attend(tensors, isa),
        shapes=tensors.shapes,
        names={each: name for name, each in (tensors.buffers | tensors.symbols).items()},
        types=tensors.types,
    )


class _Tensors:
    """The buffers of both dispatches, and the terms of an entry's lengths."""

    def __init__(self, form: GroupQuery) -> None:
        self.form, heads, size = form, form.key_heads, form.head_size
        self.symbols = {name: Symbol() for name in _SIZES}
        self.pairs = (form.inputs["cos"].sizes[1] or 0) if "cos" in form.inputs else 0
        channels = form.query_heads * size
        self.width = channels if "key" in form.inputs else channels + 2 * heads * size
        shapes: dict[str, tuple[str | int, ...]] = {
            "query": ("batch", "length", self.width),
            **dict.fromkeys(("key", "value"), ("batch", "length", heads * size)),
            **dict.fromkeys(("past_keys", "past_values"), ("batch", heads, "past_room", size)),
            **dict.fromkeys(("keys", "values"), ("batch", heads, "room", size)),
            **dict.fromkeys(("queries", "result", "means"), ("batch", "length", channels)),
            **dict.fromkeys(("cos", "sin"), ("angles", self.pairs)),
            "lasts": ("batch",),
            "positions": ("batch", "length"),
            "sinks": (form.query_heads,),
        }
        result, keys, values = form.results
        self.types = {**form.inputs, "result": result, "keys": keys, "values": values}
        self.types |= dict.fromkeys(("queries", "means"), TensorType("f32", result.sizes))
        self.shapes = {name: shape for name, shape in shapes.items() if name in self.types}
        self.buffers = {
            name: Buffer(self.types[name].element, product(map(self.size, shape)))
            for name, shape in self.shapes.items()
        }
        self.entry = Axis(self.size("batch"))
        length, total = (Position(Index(offsets=(self.size(n),))) for n in ("length", "total"))
        last = resize(Load(self.buffers["lasts"], Index.over([self.entry])), "i64")
        claimed, zero = arith("addi", last, Constant.of(1, "i64")), Constant.of(0, "i64")
        is_prompt = compare("eq", length, total)
        least = arith("select", is_prompt, zero, length)
        self.end = arith("minsi", arith("maxsi", claimed, least), total)
        self.start = arith("select", is_prompt, zero, arith("subi", self.end, length))
        has_past = compare("sle", self.start, Position(Index(offsets=(self.size("past_room"),))))
        self.is_valid = arith("andi", compare("eq", claimed, self.end), has_past)

    def size(self, size: str | int) -> Size:
        return Size(size) if isinstance(size, int) else Size(1, (self.symbols[size],))


def _attend(tensors: _Tensors, isa: InstructionSet) -> Executable:
    """The rows of a key head are the queries of its group, token after token."""
    form, buffers, entry = tensors.form, tensors.buffers, tensors.entry
    sizes = form.key_heads, "length", form.query_heads // form.key_heads, "room", form.head_size
    head, token, member, key, channel = (Axis(tensors.size(size)) for size in sizes)
    keys, values = (
        _as_type(Load(buffers[name], Index.over([entry, head, key, channel])), "f32")
        for name in ("keys", "values")
    )
    offset = Index.over([entry, token, head, member, channel])
    queries, operand = Load(buffers["queries"], offset), InPlace(keys, (key,), (channel,))
    score: Term = arith("mulf", DOT, Constant.of_float(form.scale))
    if form.softcap:
        cap = Constant.of_float(form.softcap)
        score = arith("mulf", Apply("math.tanh", (arith("divf", score, cap),), "f32"), cap)
    end = arith("addi", tensors.start, Position(Index.over([token]) + 1))
    first = arith("subi", end, Constant.of(form.window, "i64")) if form.window else None
    result = arith("select", tensors.is_valid, MEAN, Constant.of_float(math.nan))
    sinks = buffers.get("sinks")
    scoring = Product(FMA, (entry, head), (token, member), (key,), (), (channel,), queries, operand)
    mixed = InPlace(values, (channel,), (key,))
    return Attention(
        isa,
        attention_schedule(isa, scoring, mixed),
        scoring,
        score,
        mixed,
        _as_type(result, buffers["result"].type),
        Load(buffers["result"], offset),
        first_key=first,
        end_key=arith("minsi", end, tensors.end),
        sink=_as_type(Load(sinks, Index.over([head, member])), "f32") if sinks else None,
    ).executable("self_attend")


def _as_type(term: Term, type_: str) -> Term:
    cast = "arith.extf" if type_ == "f32" else "arith.truncf"
    return term if term.type == type_ else Apply(cast, (term,), type_)


class _Append:
    """A workgroup takes some tokens of a key head and its queries. A vector is a whole head."""

    def __init__(self, tensors: _Tensors, isa: InstructionSet) -> None:
        self._tensors, self._form = tensors, tensors.form
        self._code = code = Vectors(isa)
        self._sizes = {name: code.size(tensors.size(name)) for name in _SIZES}
        self._part = code.rem(GROUP, self._parts(code))
        self._cache = code.div(GROUP, self._parts(code))
        self._entry = code.div(self._cache, self._form.key_heads)
        self._head = code.rem(self._cache, self._form.key_heads)
        self._start = Cursor(code, {(tensors.entry,): self._entry}).number(tensors.start)

    def _parts(self, code: Builder) -> Number:
        length = code.size(self._tensors.size("length"))
        return code.max(code.ceil_div(length, _TOKENS_PER_GROUP), 1)

    def executable(self) -> Executable:
        code, form, tensors = self._code, self._form, self._tensors
        caches = ["past_keys", "past_values"] if form.in_place else ["keys", "values"]
        if not form.in_place:
            with code.branch(code.below(self._part, 1)) as (is_first, _), code.arm(is_first):
                self._copy_past()
        first = code.mul(self._part, _TOKENS_PER_GROUP)
        end = code.min(code.add(first, _TOKENS_PER_GROUP), self._sizes["length"])
        with code.loop(first, end) as loop:
            self._append(loop.position, caches)
        names = ["queries"] if form.in_place else ["queries", *caches]
        results = [tensors.buffers[name] for name in names]
        heads = tensors.size("batch") * form.key_heads
        return make_executable(
            "self_append", code, results, lambda c: c.mul(c.size(heads), self._parts(c))
        )

    def _copy_past(self) -> None:
        """Zeros fill what is neither past nor new."""
        code, sizes, start = self._code, self._sizes, self._start
        kept, zeros = code.min(start, sizes["past_room"]), code.zeros(self._form.head_size, "f32")
        for name in ("keys", "values"):
            with code.loop(0, kept) as loop:
                row = code.add(code.mul(self._cache, sizes["past_room"]), loop.position)
                self._store(self._load(f"past_{name}", row), name, self._row(loop.position))
            for first, end in (kept, start), (code.add(start, sizes["length"]), sizes["room"]):
                with code.loop(first, end) as loop:
                    self._store(zeros, name, self._row(loop.position))

    def _row(self, position: Number) -> Number:
        return self._code.add(self._code.mul(self._cache, self._sizes["room"]), position)

    def _append(self, token: Number, caches: list[str]) -> None:
        code, form = self._code, self._form
        line = code.add(code.mul(self._entry, self._sizes["length"]), token)
        rotate = self._rotation(token, line)
        in_query = code.mul(line, self._tensors.width // form.head_size)
        row = self._row(code.add(self._start, token))
        for number, (name, cache) in enumerate(zip(("key", "value"), caches, strict=True)):
            if name in form.inputs:
                new = self._load(name, code.add(code.mul(line, form.key_heads), self._head))
            else:
                first = form.query_heads + number * form.key_heads
                new = self._load("query", code.add(in_query, first, self._head))
            self._store(rotate(new) if name == "key" else new, cache, row)
        group = form.query_heads // form.key_heads
        first_query = code.mul(self._head, group)
        with code.loop(first_query, code.add(first_query, group)) as loop:
            query = rotate(self._load("query", code.add(in_query, loop.position)))
            self._store(query, "queries", code.add(code.mul(line, form.query_heads), loop.position))

    def _load(self, name: str, row: Number, count: int = 0) -> Value:
        """Returns a row of `count` elements, or a head, in f32."""
        code, buffer, count = self._code, self._tensors.buffers[name], count or self._form.head_size
        value = code.load(code.signature[buffer], code.mul(row, count), vector(count, buffer.type))
        return value if buffer.type == "f32" else code.apply("arith.extf", value, to="f32")

    def _store(self, head: Value, name: str, row: Number) -> None:
        code, buffer = self._code, self._tensors.buffers[name]
        head = head if buffer.type == "f32" else code.apply("arith.truncf", head, to=buffer.type)
        code.store(head, code.signature[buffer], code.mul(row, self._form.head_size))

    def _rotation(self, token: Number, line: Number) -> Callable[[Value], Value]:
        """Returns `head * cosines + partners * sines`. A position with no angle gives NaN."""
        code, pairs, size = self._code, self._tensors.pairs, self._form.head_size
        if not pairs:
            return lambda head: head
        position, row = self._position(token, line), vector(pairs, "f32")
        with code.branch(code.below(position, self._sizes["angles"])) as (inside, outside):
            outside.yielded = [code.splat(Constant.of_float(math.nan).text, row)] * 2
            with code.arm(inside):
                inside.yielded = [self._load(name, position, pairs) for name in ("cos", "sin")]
        cos, sin = inside.results
        turned = range(2 * pairs)
        if self._form.interleaved:
            partners, angles = [n ^ 1 for n in turned], [n // 2 for n in turned]
        else:
            partners = [(n + pairs) % len(turned) for n in turned]
            angles = [n % pairs for n in turned]
        signed = [angle + pairs * (n > partners[n]) for n, angle in enumerate(angles)]
        cosines = code.shuffle(cos, cos, angles)
        sines = code.shuffle(code.apply("arith.negf", sin), sin, signed)

        def rotate(head: Value) -> Value:
            straight = code.apply("arith.mulf", code.shuffle(head, head, turned), cosines)
            rotated = code.fma(code.shuffle(head, head, partners), sines, straight)
            rest = range(2 * len(turned), len(turned) + size)
            return code.shuffle(rotated, head, [*turned, *rest])

        return rotate

    def _position(self, token: Number, line: Number) -> Number:
        """Of a prompt's positions, only the very first is read, as by onnxruntime."""
        code, given = self._code, self._tensors.buffers.get("positions")
        if not given:
            return code.add(self._start, token)
        has_past = code.min(code.sub(self._sizes["total"], self._sizes["length"]), 1)
        read = code.load_scalar(code.signature[given], code.mul(line, has_past), given.type)
        return code.add(code.cast(read), code.mul(token, code.sub(1, has_past)))
