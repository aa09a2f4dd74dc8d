"""Translates scalar ops so that no narrow type is left in them.

A narrow integer is held in the low bits of an i32. The other bits mean nothing, so an op that would
see them extends its operands first. A narrow float is held as an f32, and rounded after each op.
"""

from collections.abc import Callable, Collection, Sequence

from hoistcheck.gpu import floats
from hoistcheck.gpu.code import PREDICATES, Code, UnservedError
from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Block, Operation, Type, Value
from hoistcheck.ir.types import element_bits
from hoistcheck.ir.walking import attributes_of, number_in, ops_in
from hoistcheck.toolchain.targets import Gpu

Read = Callable[[Value], Value]
"""Returns the translation of an operand."""
Special = Callable[[Operation, Read], Sequence[Value] | None]
"""Translates the ops that read memory or the position, and gives None for any other."""

_WRAPPING = {"addi", "subi", "muli", "andi", "ori", "xori", "trunci"}
_SIGNED = {"divsi", "remsi", "ceildivsi", "floordivsi", "maxsi", "minsi", "absi", "shrsi"}
_SIGNED |= {"extsi", "sitofp", "index_cast"}
_UNSIGNED = {"divui", "remui", "ceildivui", "maxui", "minui", "shrui", "shli", "ctpop"}
_UNSIGNED |= {"extui", "uitofp", "index_castui"}
_RESIZING = {"extsi", "extui", "trunci", "extf", "truncf"}
_EXACT = {"negf", "absf", "copysign", "maximumf", "minimumf", "maxnumf", "minnumf", "extf"}
_DIVISIONS = {"divsi", "remsi", "divui", "remui"}
_IDENTITIES = ("util.assume.int", "iree_tensor_ext.dispatch.workload.ordinal")


class Scalars:
    """Translates for one kernel."""

    def __init__(self, code: Code, gpu: Gpu) -> None:
        self.code, self._gpu = code, gpu

    def held(self, type_: Type) -> Type:
        """Returns the type that holds the values of another."""
        if isinstance(type_, mlir.IntegerType) and type_.width <= 64:
            return self.code.i32 if 1 < type_.width < 32 else type_
        name = str(type_)
        if name in floats.FORMATS:
            return self.code.f32
        if name in ("f32", "index") or (name == "f64" and "fp64" in self._gpu.compute):
            return type_
        raise UnservedError(f"the type {name}")

    def from_bits(self, word: Value, type_: Type) -> Value:
        """Returns the value of a narrow type whose bits are the low ones of an i32."""
        code, name = self.code, str(type_)
        if name == "f16" and self._gpu.has_halves:
            short = code.op("arith.trunci", mlir.IntegerType.get_signless(16), word)
            return code.op("arith.extf", code.f32, code.op("arith.bitcast", type_, short))
        if name in floats.FORMATS:
            return floats.decoded(code, word, floats.FORMATS[name])
        return code.compare("ne", code.binary("andi", word, 1), 0) if name == "i1" else word

    def to_bits(self, value: Value, type_: Type) -> Value:
        """Returns the bits of a narrow value in an i32, below zeros."""
        code, name = self.code, str(type_)
        if name == "f16" and self._gpu.has_halves:
            half = code.op("arith.truncf", type_, value)
            short = code.op("arith.bitcast", mlir.IntegerType.get_signless(16), half)
            return code.op("arith.extui", code.i32, short)
        if name in floats.FORMATS:
            return floats.encoded(code, value, floats.FORMATS[name])
        return self._extended(value, type_, signed=False)

    def rounded(self, value: Value, type_: Type) -> Value:
        if value.type == type_ or not isinstance(type_, mlir.FloatType):
            return value
        return self.from_bits(self.to_bits(value, type_), type_)

    def constant(self, attribute: mlir.Attribute) -> Value:
        number = number_in(attribute)
        if number is None:
            raise UnservedError(f"a constant of type {attribute.type}")
        held = self.held(attribute.type)
        if held == attribute.type:
            return self.code.op("arith.constant", held, value=attribute)
        return self.code.number(number, held)

    def block(
        self,
        block: Block,
        arguments: Sequence[Value],
        outer: Read,
        special: Special,
        unrounded: Collection[Value] = (),
    ) -> list[Value]:
        """Translates a block's ops, and returns the operands of its last."""
        values = dict(zip(block.arguments, arguments, strict=True))

        def read(value: Value) -> Value:
            return values[value] if value in values else outer(value)

        *ops, last = ops_in(block)
        for op in ops:
            rounds = not (len(op.results) == 1 and op.result in unrounded)
            results = self.translate(op, read, special, rounds=rounds)
            values.update(zip(op.results, results, strict=True))
        return list(map(read, last.operands))

    def translate(
        self, op: Operation, read: Read, special: Special, *, rounds: bool = True
    ) -> Sequence[Value]:
        """Returns an op's results."""
        if (results := special(op, read)) is not None:
            return results
        dialect, _, verb = op.name.partition(".")
        if op.name in _IDENTITIES:
            return list(map(read, op.operands))
        if op.name in ("scf.for", "scf.if", "scf.while"):
            return self._control(op, read, special)
        if dialect not in ("arith", "math", "affine") or len(op.regions):
            raise UnservedError(op.name)
        if verb == "constant":
            return [self.constant(op.attributes["value"])]
        operands = list(map(read, op.operands))
        types = [each.type for each in (*op.operands, *op.results)]
        if len(op.results) != 1:
            if any(self.held(each) != each for each in types):
                raise UnservedError(f"{op.name} of {types[0]}")
            return Operation.create(
                op.name, types[len(operands) :], operands, attributes_of(op)
            ).results
        result = self.operation(op, operands)
        return [self.rounded(result, types[-1]) if rounds and _rounds(verb) else result]

    def operation(self, op: Operation, operands: Sequence[Value]) -> Value:
        """Returns the one result of an op for other operands, before it is rounded."""
        code, verb, attributes = self.code, op.name.partition(".")[2], attributes_of(op)
        source, type_ = op.operands[0].type if operands else op.result.type, op.result.type
        held = self.held(type_)
        if verb == "select":
            return code.select(*operands)
        if verb == "bitcast" and element_bits(type_) < 32:
            return self.from_bits(self.to_bits(operands[0], source), type_)
        is_logic = source == code.i1 and verb in ("andi", "ori", "xori")
        if isinstance(source, mlir.IntegerType) and source.width < 32 and not is_logic:
            operands = self._widened(op, verb, operands)
            attributes.pop("overflowFlags", None)
            if type_ == source == code.i1 and verb != "cmpi":
                return self.from_bits(code.op(op.name, code.i32, *operands), type_)
        if verb in _RESIZING and operands[0].type == held:
            return operands[0]
        if verb == "trunci":
            return code.op(op.name, held, *operands)
        if verb == "remf" and held == code.f32 and self._gpu.is_spirv:
            return floats.remainder(code, *operands)
        if verb in _DIVISIONS and type_ == code.i64 and "int64" not in self._gpu.compute:
            return _long_division(code, verb, *operands)
        if (
            verb == "remsi" and self._gpu.is_spirv
        ):  # IREE's has the wrong sign for the least number.
            whole = code.binary("muli", code.binary("divsi", *operands), operands[1])
            return code.binary("subi", operands[0], whole)
        return code.op(op.name, held, *operands, **attributes)

    def _widened(self, op: Operation, verb: str, operands: Sequence[Value]) -> Sequence[Value]:
        source = op.operands[0].type
        if verb in _WRAPPING and source != self.code.i1:
            return operands
        if verb == "cmpi":
            signed = PREDICATES[mlir.IntegerAttr(op.attributes["predicate"]).value][0] == "s"
        elif verb in _SIGNED | _UNSIGNED | _WRAPPING:
            signed = verb in _SIGNED
        else:
            raise UnservedError(f"{op.name} of {source}")
        return [self._extended(each, source, signed=signed) for each in operands]

    def _extended(self, value: Value, type_: Type, *, signed: bool) -> Value:
        code, bits = self.code, element_bits(type_)
        if bits == 1:
            return code.select(value, -1 if signed else 1, code.number(0, code.i32))
        if signed:
            return code.binary("shrsi", code.binary("shli", value, 32 - bits), 32 - bits)
        return code.binary("andi", value, (1 << bits) - 1)

    def _control(self, op: Operation, read: Read, special: Special) -> Sequence[Value]:
        code, operands = self.code, list(map(read, op.operands))
        bodies = [each.blocks[0] for each in op.regions if len(each.blocks)]
        if op.name == "scf.for":
            return code.loop(
                operands[:3],
                operands[3:],
                lambda counter, state: self.block(bodies[0], [counter, *state], read, special),
            )
        if op.name == "scf.while" and (operands or len(op.results)):
            raise UnservedError("scf.while with a state")
        types = [self.held(each.type) for each in op.results]
        copy = Operation.create(op.name, code.halved(types), operands, regions=2)
        for body, region in zip(bodies, copy.regions, strict=False):
            with code.inside(region.blocks.append()):
                last = code.halves(self.block(body, [], read, special))
                Operation.create(ops_in(body)[-1].name, operands=last)
        return code.joined(copy.results, types)


def _rounds(verb: str) -> bool:
    return verb not in _EXACT and verb not in ("select", "bitcast")


def _long_division(code: Code, verb: str, left: Value, right: Value) -> Value:
    """Divides two i64 a bit at a time. IREE emulates their other arithmetic, but not this."""
    do, zero = code.binary, code.number(0, code.i64)

    def negated(value: Value, if_negative: Value) -> Value:
        if verb.endswith("ui"):
            return value
        return code.select(code.compare("slt", if_negative, 0), do("subi", zero, value), value)

    divisor = negated(right, right)

    def step(_: Value, state: Sequence[Value]) -> Sequence[Value]:
        quotient, rest = state
        carries = code.compare("slt", rest, 0)
        rest = do("ori", do("shli", rest, 1), do("shrui", quotient, 63))
        fits = do("ori", carries, code.compare("uge", rest, divisor))
        quotient = do("ori", do("shli", quotient, 1), code.select(fits, 1, zero))
        return quotient, code.select(fits, do("subi", rest, divisor), rest)

    bounds = [code.number(each, code.index_type) for each in (0, 64, 1)]
    quotient, rest = code.loop(bounds, [negated(left, left), zero], step)
    if verb.startswith("div"):
        return negated(quotient, do("xori", left, right))
    return negated(rest, left)
