"""The audit of methods: does a call write a whole weight that its methods keep narrow?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hoistcheck.analysis.growth import LARGE_BYTES
from hoistcheck.analysis.records import Stored, Use
from hoistcheck.ir import constants
from hoistcheck.ir.barriers import BARRIER
from hoistcheck.ir.mlir import Attribute, Operation, Value
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import DISPATCHES, children, global_of, nested_ops, symbol_name
from hoistcheck.policy.plan import Plan
from hoistcheck.policy.widening import Widening


def broken_promises(
    module: Operation, plan: Plan, stored: Sequence[Stored], exported: Mapping[str, str]
) -> list[str]:
    """Returns the ids of such uses. `module` is at the end of dispatch creation."""
    promised: dict[str, list[tuple[int, str]]] = defaultdict(list)
    # A copy cannot be traced to one use, so a weight with any other kind of use is exempt.
    exempt = {entry.candidate.name for entry in plan.entries if not entry.decision.enforced}
    for candidate, use, widening in plan.choices:
        if not _keeps_narrow(use, widening):
            exempt.add(candidate.name)
        elif candidate.result_bytes > LARGE_BYTES:
            promised[candidate.name].append((candidate.result_bytes, use.id))
    if exempt.issuperset(promised):
        return []
    names = {each.key: each.name or "" for each in stored}
    broken: list[str] = []
    for size, source in _constant_results(module):
        key = constants.key_of(source) or ""
        name = names.get(exported.get(key, key), "")
        if name not in exempt:
            broken += [id_ for whole, id_ in promised[name] if size >= whole]
    return broken


def _keeps_narrow(use: Use, widening: Widening) -> bool:
    return widening.offer_in(use).narrow or widening.panels > 1


def _constant_results(module: Operation) -> Iterator[tuple[int, Attribute]]:
    """Yields the size and largest source of each tensor that a call computes from constants."""
    globals_ = {
        symbol_name(op): constants.value_of(op)
        for op in children(module)
        if op.name == "util.global" and "is_mutable" not in op.attributes
    }
    sources: dict[Value, Attribute | None] = {}
    for function in (op for op in children(module) if op.name == "util.func"):
        for op in nested_ops(function, skip=DISPATCHES):
            if op.name == "util.global.load":
                if global_of(op) in globals_:
                    sources[op.result] = globals_[global_of(op)]
            elif op.name != BARRIER and all(operand in sources for operand in op.operands):
                found = (constants.value_of(op), *(sources[each] for each in op.operands))
                known = [each for each in found if each is not None]
                source = max(known, key=lambda each: value_type(each.type).bytes, default=None)
                sources |= dict.fromkeys(op.results, source)
                if source is not None and op.name == "flow.dispatch.workgroups":
                    yield from ((value_type(each.type).bytes, source) for each in op.results)
