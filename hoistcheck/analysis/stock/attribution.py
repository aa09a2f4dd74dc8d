"""Traces the tensors that a compiled module keeps back to weights and candidates.

A source weight is known by its content, and a tensor made at load by the weights that its
initializer reads. A folded tensor has neither, so it is matched by size to a candidate expected to
fold. Where several have that size, the one with its location goes first.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hoistcheck.analysis.records import (
    Analysis,
    Candidate,
    Placement,
    Reason,
    Root,
    Stock,
    Storage,
    Stored,
)
from hoistcheck.analysis.stock.inventory import INLINED_BYTES, Item


def global_name(candidate_id: str) -> str:
    """Returns the symbol of the global that hoistcheck makes for a candidate."""
    return f"__hoistcheck_{candidate_id.replace('-', '_')}"


def packed_label(candidate_id: str) -> str:
    """Returns the location of the globals that hold a weight in a method's own layout."""
    return f"{global_name(candidate_id)}_packed"


def attribute(
    items: Sequence[Item], analysis: Analysis, expected: Mapping[str, Placement]
) -> tuple[Stored, ...]:
    """Names each kept tensor. `expected` has each candidate's placement, unless it is absorbed."""
    roots = {root.key: root for root in analysis.roots}
    present = {item.key for item in items}
    origins = _Origins(analysis, expected, [r for r in analysis.roots if r.key not in present])
    packed = {packed_label(each.id): each for each in analysis.candidates}
    found: dict[str, Stored] = {}
    main_roots: dict[str, Root] = {}
    for item in sorted(items, key=lambda item: item.storage is Storage.LOAD):
        candidate, root = None, roots.get(item.copy_of or item.key)
        derived = not root or bool(item.copy_of)
        type_ = str(item.type)
        if weight := packed.get(item.label):
            root, derived = weight.roots[0], True
            folded = expected.get(weight.id) is Placement.FOLD and not weight.is_root
            candidate = weight if folded else None
            type_ = candidate.result_type if candidate else root.type
        elif not root and item.storage is not Storage.LOAD:
            candidate, root = origins.of_folded(item)
        elif not root:
            behind = [main_roots[key] for key in sorted(item.sources) if key in main_roots]
            candidate, root = origins.of_loaded(item, behind)
        if root:
            main_roots[item.key] = root
        own_name = item.label if item.storage is Storage.LOAD and not item.sources else None
        found[item.key] = Stored(
            name=candidate.name if candidate else root.name if root else own_name,
            storage=item.storage,
            type=type_,
            bytes=item.type.bytes,
            key=item.key,
            source_type=root.type if root else "",
            source_bytes=root.bytes if root else 0,
            derived=derived,
            candidate=candidate.id if candidate else None,
            mutable=item.mutable,
        )
    return tuple(found.values())


class _Origins:
    """Hands out each candidate at most once for each kind of storage."""

    def __init__(
        self, analysis: Analysis, expected: Mapping[str, Placement], gone: list[Root]
    ) -> None:
        self._expected = expected
        self._folded: dict[int, dict[str, list[Candidate]]] = defaultdict(dict)
        self._others: dict[int, list[Candidate]] = defaultdict(list)
        self._gone: dict[int, list[Root]] = defaultdict(list)
        self._by_root: dict[str, list[Candidate]] = defaultdict(list)
        self._tables: dict[int, list[Candidate]] = defaultdict(list)
        """Those whose data, if any, is small enough to move into a dispatch's code."""
        self._by_symbol = {global_name(c.id): c for c in analysis.candidates}
        spent: set[str] = set()
        for candidate in (each for each in reversed(analysis.candidates) if not each.is_root):
            size = candidate.result_bytes
            if expected.get(candidate.id) is not Placement.FOLD:
                self._others[size].append(candidate)
            elif not candidate.twin_of:
                self._folded[size].setdefault(candidate.location, []).append(candidate)
                spent.update(root.key for root in candidate.roots[:1])
            if candidate.has_source and all(r.bytes <= INLINED_BYTES for r in candidate.roots):
                self._tables[size].append(candidate)
            for root in candidate.roots[:1]:
                self._by_root[root.key].append(candidate)
        for root in sorted(gone, key=lambda root: root.key not in spent):
            self._gone[root.bytes].append(root)

    def of_folded(self, item: Item) -> tuple[Candidate | None, Root | None]:
        size = item.type.bytes
        if located := self._folded[size]:
            location = item.label if item.label in located else next(reversed(located))
            candidate = located[location].pop()
            if not located[location]:
                del located[location]
        elif self._gone[size]:
            return None, self._gone[size].pop()
        elif self._others[size]:
            candidate = self._others[size].pop()
        else:
            return None, None
        return candidate, next(iter(candidate.roots), None)

    def of_loaded(self, item: Item, behind: list[Root]) -> tuple[Candidate | None, Root | None]:
        if candidate := self._by_symbol.get(item.label):
            return candidate, next(iter(candidate.roots), None)
        size = item.type.bytes
        # Padding for a data-tiled layout can change the size a little.
        options = [
            candidate
            for root in behind
            for candidate in self._by_root[root.key]
            if size / 1.5 <= candidate.result_bytes <= size * 1.5
        ]
        if not behind and item.label.startswith("__hoisted") and self._tables[size]:
            table = self._tables[size].pop()
            return table, next(iter(table.roots), None)
        if not options:
            return None, max(behind, key=lambda root: root.bytes, default=None)
        candidate = max(
            reversed(options),
            key=lambda c: (
                self._expected.get(c.id) is Placement.LOAD,
                self._expected.get(c.id) is Placement.INLINE,
                -abs(c.result_bytes - size),
            ),
        )
        self._by_root[candidate.roots[0].key].remove(candidate)
        return candidate, candidate.roots[0]


def with_observed_stock(analysis: Analysis, items: Sequence[Item]) -> Analysis:
    """Adds what stock's later hoisting runs do, from the inventory of a stock compilation."""
    expected = {
        candidate.id: candidate.stock.placement
        for candidate in analysis.candidates
        if candidate.stock.reason is not Reason.NO_ESCAPE
    }
    stored = attribute(items, analysis, expected)
    loaded = {each.candidate: each.bytes for each in stored if each.storage is Storage.LOAD}
    folded = {each.candidate for each in stored if each.storage is not Storage.LOAD}
    kept = {item.key for item in items}
    candidates = []
    for candidate in analysis.candidates:
        stock = candidate.stock
        if candidate.id in loaded and stock.placement is not Placement.LOAD:
            before = stock.net_bytes if candidate.id in folded else 0
            net_bytes = before + loaded[candidate.id]
            stock = Stock(Placement.LOAD, Reason.HOISTED_LATE, stock.first_run, net_bytes)
        elif candidate.id in folded and _is_folded_cast(candidate, kept):
            stock = Stock(Placement.FOLD, Reason.FOLDED_EARLY, stock.first_run, candidate.net_bytes)
        candidates.append(replace(candidate, stock=stock))
    return replace(analysis, candidates=tuple(candidates), stock=stored)


def _is_folded_cast(candidate: Candidate, kept: set[str]) -> bool:
    """Hoisting refuses a lone cast, so if its source is gone, MLIR's own folder took it."""
    refused = candidate.stock.placement is Placement.INLINE and not candidate.cannot_fold
    return refused and candidate.widened and candidate.roots[0].key not in kept
