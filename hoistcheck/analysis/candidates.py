"""Candidates as records: their names, sizes and chains, and what stock's first run does."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Candidate, Placement, Reason, Root, Step, Stock
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.uses import describe_use
from hoistcheck.analysis.value_numbering import find_twins
from hoistcheck.analysis.weights import describe_weights
from hoistcheck.ir.graph import Node
from hoistcheck.ir.names import describe_location
from hoistcheck.toolchain.flags import HoistingFlags

_MOST_ROOTS = 8
_MOST_STEPS = 40
_TABLE_GROWTH = 8
_LINE_AND_COLUMN = re.compile(r":\d+:\d+$")


def describe_candidates(expressions: Expressions, flags: HoistingFlags) -> dict[Node, Candidate]:
    """Returns a record of each candidate, each after those that it is made from.

    After them come the roots that a contraction reads as they are.
    """
    weights = (
        {} if expressions.as_is else describe_weights(expressions, tiles_late=flags.tiles_late)
    )
    return _Describer(expressions, flags).records | weights


class _Describer:
    def __init__(self, expressions: Expressions, flags: HoistingFlags) -> None:
        self._all = expressions
        self._flags = flags
        self._twins = find_twins(expressions)
        self._ids: Counter[str] = Counter()
        self._upstream: dict[Node, list[Node]] = {}
        """The candidates that each is made from directly."""
        self._roots: dict[Node, frozenset[Node]] = {}
        self._sources: dict[Node, dict[Hashable, int]] = {}
        """The stored tensors that each is made from (roots and compact candidates), and sizes."""
        chosen = set(expressions.candidates)
        for node in expressions.candidates:
            self._trace(node, expressions.chain(node, chosen.__contains__)[:-1], chosen)
        self._held = {self._identity(node) for node in expressions.reads}
        self._demand: Counter[Hashable] = Counter()
        for node in expressions.candidates:
            if node not in self._twins and (node in expressions.reads or self._is_compact(node)):
                self._demand.update(dict.fromkeys(self._sources[node], node.type.bytes))
        self.records: dict[Node, Candidate] = {}
        for node in expressions.candidates:
            self.records[node] = self._describe(node)

    def _is_compact(self, node: Node) -> bool:
        return self._all.growth[node].compact

    def _identity(self, node: Node) -> Hashable:
        return self._all.roots[node].key if node in self._all.roots else self._twins.get(node, node)

    def _trace(self, node: Node, chain: list[Node], chosen: set[Node]) -> None:
        upstream = self._upstream[node] = [each for each in chain if each in chosen]
        own = [each for each in chain if each in self._all.hoisting.roots and each.type.is_tensor]
        self._roots[node] = frozenset(own).union(*(self._roots[each] for each in upstream))
        stored = [each for each in own if each in self._all.roots]
        stored += [each for each in upstream if self._is_compact(each)]
        sources = {self._identity(each): each.type.bytes for each in stored}
        for each in upstream:
            if not self._is_compact(each):
                sources |= self._sources[each]
        self._sources[node] = sources

    def _describe(self, node: Node) -> Candidate:
        assert node.op
        data = [each for each in self._roots[node] if each in self._all.roots]
        data.sort(key=lambda n: (-n.type.elements, -n.type.bytes, self._all.roots[n].name))
        roots = tuple(dict.fromkeys(self._all.roots[each] for each in data[:_MOST_ROOTS]))
        location = describe_location(node.op.handle.location)
        function = node.op.function_name
        size = node.type.bytes if node.type.is_tensor else (node.type.bits + 7) // 8
        obstacle = self._obstacle(node)
        sources = self._sources[node]
        shares = {key: self._share(key, size) for key in sources}
        freed = 0 if obstacle else sum(int(sources[key] * share) for key, share in shares.items())
        largest = max(sources, key=sources.__getitem__, default=None)
        chain = self._steps(node)
        growth = self._all.growth[node]
        padded = growth.copied and size > 2 * growth.basis_bytes > 0
        grown = self._all.is_computed(node) and size > _TABLE_GROWTH * growth.basis_bytes
        twin = self._twins.get(node)
        candidate = Candidate(
            id=self._id(function, roots, chain),
            name=roots[0].name if roots else location or "(unnamed)",
            function=function,
            location=location,
            source_type=roots[0].type if roots else "",
            result_type=str(node.type),
            element_type=(data[0] if data else node).type.element,
            elements=node.type.elements,
            source_bytes=sum(root.type.bytes for root in self._roots[node]),
            result_bytes=size,
            net_bytes=size - freed,
            compact_bytes=min(growth.basis_bytes, size),
            widened=growth.widened,
            padded=padded,
            generated=grown and not (growth.widened or padded or growth.costly),
            costly=growth.costly,
            sources_die=not obstacle and (largest is None or shares[largest] == 1),
            cannot_fold=obstacle,
            stock=self._first_run(node, obstacle),
            has_source=self._all.is_computed(node),
            twin_of=self.records[twin].id if twin else None,
            sources=tuple(self.records[each].id for each in self._upstream[node]),
            roots=roots,
            uses=tuple(
                describe_use(r, tiles_late=self._flags.tiles_late)
                for r in self._all.reads.get(node, ())
            ),
            chain=chain,
        )
        folded_before = twin and candidate.stock.placement is Placement.FOLD
        net = 0 if folded_before else candidate.net_bytes_at(candidate.stock.placement)
        return replace(candidate, stock=replace(candidate.stock, net_bytes=net))

    def _share(self, source: Hashable, size: int) -> float:
        """The part of a source that dies with a value of this size."""
        return 0 if source in self._held else size / max(self._demand[source], size, 1)

    def _obstacle(self, node: Node) -> Reason | None:
        if reason := self._all.obstacles.get(node):
            return reason
        if not (
            node.type.element in self._flags.foldable or hoistability.is_stored_as_bytes(node.type)
        ):
            return Reason.UNSUPPORTED_TYPE
        return None if self._flags.const_eval else Reason.CONST_EVAL_OFF

    def _first_run(self, node: Node, obstacle: Reason | None) -> Stock:
        if not self._flags.hoisting:
            refusal = Reason.HOISTING_OFF
        elif node not in self._all.hoisted:
            refusal = self._all.hoisting.refusals.get(node, Reason.NO_ESCAPE)
        elif node.op and node.op.handle in self._all.lifted:
            refusal = Reason.IN_BRANCH
        else:
            placement = Placement.LOAD if obstacle else Placement.FOLD
            return Stock(placement, obstacle or Reason.HOISTED, Reason.HOISTED)
        return Stock(Placement.INLINE, refusal, refusal)

    def _steps(self, node: Node) -> tuple[Step, ...]:
        nearest = {node: None}
        pending = [node]
        for each in pending:
            assert each.op
            for source in filter(self._all.has_data, each.op.inputs):
                if source not in nearest and len(nearest) < _MOST_STEPS:
                    nearest[source] = None
                    pending.append(source)
        order = sorted(nearest, key=self._all.rank)
        index = {each: number for number, each in enumerate(order)}
        growth = self._all.growth
        below_cut = set() if growth[node].is_cut else {node}
        cuts: set[Node] = set()
        steps = []
        for each in reversed(order):
            assert each.op
            inputs = [source for source in each.op.inputs if source in index]
            for source in inputs if each in below_cut else ():
                (cuts if growth[source].is_cut else below_cut).add(source)
            root = self._all.roots.get(each)
            kind = "parameter" if root and root.parameter else "constant"
            steps.append(
                Step(
                    op=kind if root else _op_label(each),
                    type=str(each.type),
                    bytes=each.type.bytes,
                    inputs=tuple(index[source] for source in inputs),
                    name=root.name if root else None,
                    cut=each in cuts,
                    widens=growth[each].widens,
                )
            )
        return tuple(reversed(steps))

    def _id(self, function: str, roots: tuple[Root, ...], chain: tuple[Step, ...]) -> str:
        """A line number moves with unrelated edits, so such a root goes by its content."""
        anchors = [r.key if _LINE_AND_COLUMN.search(r.name) else r.name for r in roots[:1]]
        steps = sorted((step.op, step.type) for step in chain)
        digest = hashlib.sha256(ascii((function, anchors, steps)).encode()).hexdigest()[:10]
        self._ids[digest] += 1
        return digest if self._ids[digest] == 1 else f"{digest}-{self._ids[digest]}"


def _op_label(node: Node) -> str:
    """Names a generic op by what its body does."""
    op = node.op
    assert op
    if op.name != "linalg.generic" or not op.loops:
        return op.name
    if op.loops.copies:
        return f"{op.name} ({'broadcast' if hoistability.is_broadcast(op) else 'transpose'})"
    quiet = ("linalg.yield", "linalg.index", "arith.constant", "arith.index_cast")
    verbs = list(
        dict.fromkeys(c.name.partition(".")[2] for c in op.children if c.name not in quiet)
    )
    shown = verbs if len(verbs) <= 4 else [*verbs[:4], "..."]
    return f"{op.name} ({', '.join(shown)})"
