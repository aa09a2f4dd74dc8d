"""Widening after a gather.

Requires a structured op that reads a table only through `tensor.extract`. Ensures that it extracts
from the narrow tensors instead and widens those elements, with the same arithmetic.
"""

from hoistcheck.analysis.records import Candidate, Offer, Refusal, Use
from hoistcheck.expr.indices import Axis
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Value
from hoistcheck.lifting.formulas import Formula, axes_of
from hoistcheck.methods import emit_scalar
from hoistcheck.methods.base import Choice, Match, Method, Site
from hoistcheck.methods.settings import Costs, Widen
from hoistcheck.methods.sources import Sources


class AfterGather(Method[Formula]):
    name = Widen.AFTER_GATHER

    def match(self, site: Site) -> Match[Formula] | Refusal:
        if not site.read.look_ups:
            return Refusal(self.name, "its consumer is no plain look-up")
        if not site.formula:
            return Refusal(self.name, "its chain is not elementwise")
        detail = "a look-up reads only a part of it"
        return Match(Offer(self.name, detail, narrow=True, skips=site.skips), site.formula)

    def cost(self, candidate: Candidate, use: Use, offer: Offer, costs: Costs) -> float:
        return 0

    def emit(self, choice: Choice[Formula], sources: Sources) -> None:
        formula = choice.found
        captured = emit_scalar.captures(formula, sources)
        tensors = {
            load: builder.reshape(
                sources.inline(formula.nodes[load.buffer]),
                [axis.size.factor for axis in axes_of(load)],
            )
            for load in formula.loads
        }
        for look_up in choice.site.read.look_ups:
            with mlir.InsertionPoint(look_up.handle):
                positions = _positions(formula, list(look_up.handle.operands)[1:])
                known = dict(captured)
                for load, tensor in tensors.items():
                    known[load] = builder.extract(tensor, [positions[a] for a in axes_of(load)])
                value = emit_scalar.evaluate(formula.term, known, positions.__getitem__)
            look_up.handle.result.replace_all_uses_with(value)


def _positions(formula: Formula, indices: list[Value]) -> dict[Axis, Value]:
    positions = {}
    for axes, rest in zip(formula.dims, indices, strict=True):
        for axis in axes[:0:-1]:
            size = builder.index(axis.size.factor)
            positions[axis] = builder.unsigned_op("remui", rest, size)
            rest = builder.unsigned_op("divui", rest, size)
        positions |= dict.fromkeys(axes[:1], rest)
    return positions
