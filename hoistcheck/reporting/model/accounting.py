"""Gives each byte of a module, of its archives and of its load-time memory to one row.

The totals come from the files and the allocator, and the names from the compiler's IR. What the
IR does not explain is padding as far as alignment accounts for it, and else unattributed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from hoistcheck.analysis.records import Candidate, Placement, Reason, Root, Storage, Stored
from hoistcheck.artifacts.records import Row
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.reporting.model.records import CODE, METADATA, PADDING, UNATTRIBUTED, WeightRow
from hoistcheck.runtime.records import Measurement

_ALIGNMENT = 64
_HOISTED = ("__hoisted", "__hoistcheck", "__encoded")
_LINE_AND_COLUMN = re.compile(r":\d+:\d+$")


@dataclass(frozen=True)
class Parameter:
    """A parameter that a module reads, or that one of its archives holds."""

    name: str
    keys: tuple[str, ...]
    """The identities under which the IR may know it."""
    used_bytes: int
    archive_bytes: int


@dataclass
class _Account:
    file: int = 0
    archive: int = 0
    parameter: int = 0
    load: int = 0
    roots: list[Root] = field(default_factory=list)
    forms: list[Stored] = field(default_factory=list)

    @property
    def memory(self) -> int:
        return self.file + self.parameter + self.load


def bare_rows(measurement: Measurement) -> tuple[WeightRow, ...]:
    """Returns the rows of a module whose model is not at hand. Only parameters have names."""
    named = [
        _weight_row(each.key, _Account(parameter=each.bytes), ()) for each in measurement.parameters
    ]
    rest = _Account(
        file=measurement.embedded_bytes,
        archive=sum(each.file_bytes - each.overhead_bytes for each in measurement.archives),
        parameter=(measurement.parameter_bytes or 0) - sum(row.parameter_bytes for row in named),
        load=measurement.load_bytes or 0,
    )
    # Rows that already name weights hold the padding between tensors, which is embedded too.
    outside = {row.name: row.file_bytes for row in measurement.rows if row.name in (CODE, METADATA)}
    outside[PADDING] = measurement.file_bytes - rest.file - sum(outside.values())
    rows = tuple(Row(name, size, 0) for name, size in (outside | {UNATTRIBUTED: 0}).items())
    made_up = _made_up_rows(replace(measurement, rows=rows), _Account(), rest)
    return (*(replace(row, growth_bytes=0) for row in named), *made_up)


def weight_rows(
    measurement: Measurement, plan: Plan, stored: Sequence[Stored], parameters: Sequence[Parameter]
) -> tuple[WeightRow, ...]:
    """Returns a row for each weight, largest first, and then the made-up rows."""
    accounts: dict[str | None, _Account] = defaultdict(_Account)
    stored, variables = _name_variables(stored)
    in_file = _credit_parameters(accounts, stored, parameters)
    padding, rest = _Account(), accounts[None]
    embedded, padding.file, rest.file = _fit(in_file, measurement.embedded_bytes)
    made = [each for each in stored if each.storage is Storage.LOAD]
    loaded, padding.load, rest.load = _fit(made, measurement.load_bytes or 0)
    for each in (*embedded, *loaded):
        account = accounts[each.name]
        account.forms.append(each)
        if each.storage is Storage.LOAD:
            account.load += each.bytes
        else:
            account.file += each.bytes
    rest.parameter += (measurement.parameter_bytes or 0) - sum(p.used_bytes for p in parameters)
    data = sum(each.file_bytes - each.overhead_bytes for each in measurement.archives)
    rest.archive += data - sum(each.archive_bytes for each in parameters)
    packed = [
        entry.candidate
        for entry in plan.entries
        if any(use.repacks for use in entry.decision.widening)
    ]
    _credit_sources(accounts, plan, packed)
    known = {root.key for root in plan.analysis.roots}
    for variable in (each for each in variables if each.key not in known):
        accounts[variable.name].roots.append(variable)
    entries: dict[str, list[Entry]] = defaultdict(list)
    for entry in plan.placed:
        entries[entry.candidate.name].append(entry)
    rows = [
        _weight_row(name, account, entries[name], {each.id for each in packed if each.name == name})
        for name, account in accounts.items()
        if name is not None
    ]
    rows.sort(key=lambda row: (-(row.memory_bytes or 0), row.name))
    return (*rows, *_made_up_rows(measurement, padding, rest))


def _name_variables(stored: Sequence[Stored]) -> tuple[list[Stored], list[Root]]:
    """A global that the model itself keeps, such as a cache, is a source and not hoisting's doing.

    If it has initial data, loading copies that, and the two count once.
    """
    left = {each.key: each for each in stored}
    unnamed = [each for each in stored if not each.name and each.storage is not Storage.LOAD]
    variables = []
    for each in stored:
        symbol = each.key.removeprefix("global:")
        if each.storage is not Storage.LOAD or each.source_bytes or symbol.startswith(_HOISTED):
            continue
        initial = next((data for data in unnamed if data.type == each.type and not each.name), None)
        if initial:
            unnamed.remove(initial)
            del left[each.key]
        left[(initial or each).key] = replace(initial or each, name=symbol)
        variables.append(Root(symbol, each.type, each.bytes, each.key))
    return list(left.values()), variables


def _credit_parameters(
    accounts: dict[str | None, _Account], stored: Sequence[Stored], parameters: Iterable[Parameter]
) -> list[Stored]:
    """Returns the tensors left for the file. IR from before an export still shows all of them."""
    kept = {each.key: each for each in stored if each.storage is not Storage.LOAD}
    left, strangers = dict(kept), []
    found: list[tuple[Parameter, Stored | None]] = []
    for parameter in parameters:
        if key := next((key for key in parameter.keys if key in kept and parameter.used_bytes), ""):
            found.append((parameter, kept[key]))
            left.pop(key, None)
        else:
            strangers.append(parameter)
    # The IR knows a resource by its name and not by its content, so only its size can tell.
    resources: dict[int, list[str]] = defaultdict(list)
    for key in reversed([key for key in left if key.startswith("resource:")]):
        resources[left[key].bytes].append(key)
    for parameter in strangers:
        alike = resources[parameter.used_bytes]
        found.append((parameter, left.pop(alike.pop()) if alike else None))
    for parameter, form in found:
        account = accounts[form.name if form and form.name else parameter.name]
        account.parameter += parameter.used_bytes
        account.archive += parameter.archive_bytes
        account.forms += filter(None, [form])
    return [each for each in left.values() if each.storage is Storage.EMBEDDED]


def _fit(tensors: Sequence[Stored], total: int) -> tuple[list[Stored], int, int]:
    """Splits `total` into tensors, their padding and the rest.

    The compiler can still drop a tensor after the IR was read, so one with no room is left out.
    """
    fitting = []
    for tensor in sorted(tensors, key=lambda tensor: -tensor.bytes):
        if tensor.bytes <= total:
            fitting.append(tensor)
            total -= tensor.bytes
    padding = min(total, sum(-tensor.bytes % _ALIGNMENT for tensor in fitting))
    return fitting, padding, total - padding


def _credit_sources(
    accounts: dict[str | None, _Account], plan: Plan, packed: Sequence[Candidate]
) -> None:
    """A root that is gone, such as a scale, counts for the weight that now holds it."""
    folded = {
        form.candidate
        for account in accounts.values()
        for form in account.forms
        if form.storage is not Storage.LOAD
    }
    heirs = {root.key: each.name for each in reversed(packed) for root in each.roots} | {
        root.key: entry.candidate.name
        for entry in reversed(plan.entries)
        if entry.candidate.id in folded
        for root in entry.candidate.roots
    }
    kept = {name for name, account in accounts.items() if account.forms}
    for root in plan.analysis.roots:
        name = root.name if root.name in kept else heirs.get(root.key, root.name)
        accounts[name].roots.append(root)


def _weight_row(
    name: str, account: _Account, entries: Sequence[Entry], packed: Collection[str] = ()
) -> WeightRow:
    """`packed` has the ids of its candidates that a kernel reads in a layout of its own."""
    namesakes = [root for root in account.roots if root.name == name]
    own = max(namesakes, key=lambda root: root.bytes, default=None)
    lesser = {root.key for root in namesakes if root is not own}
    source_bytes = sum(root.bytes for root in account.roots)
    entry = _deciding(account.forms, entries)
    decision = entry.decision if entry else None
    placement = decision.placement if decision else None
    rule, reason = (decision.rule, str(decision.reason)) if decision else (None, None)
    is_variable = own and own.key.startswith("global:")
    if account.load and placement is not Placement.LOAD and not is_variable:
        placement, rule, reason = Placement.LOAD, "default", str(Reason.HOISTED_LATE)
    # A kernel's layout may take several blocks, for the values and for their scales.
    forms = [form for form in account.forms if form.key not in lesser]
    blocks = [
        f
        for f in forms
        if packed and f.derived and f.storage is not Storage.LOAD and f.candidate in (None, *packed)
    ]
    types = [form.type for form in forms if form not in blocks]
    if blocks:
        types.append(f"{blocks[0].type} packed")
    return WeightRow(
        name=name,
        # A line number moves with unrelated edits, so such a weight goes by its content.
        id=own.key if own and _LINE_AND_COLUMN.search(name) else f"name:{name}",
        file_bytes=account.file,
        memory_bytes=account.memory,
        archive_bytes=account.archive,
        parameter_bytes=account.parameter,
        load_bytes=account.load,
        source_type=own.type if own else "",
        source_bytes=source_bytes,
        stored_type=" + ".join(types),
        growth_bytes=account.memory - source_bytes,
        placement=placement,
        rule=rule,
        reason=reason,
        candidate=entry.candidate.id if entry else None,
    )


def _deciding(forms: Sequence[Stored], entries: Sequence[Entry]) -> Entry | None:
    """Returns the candidate that best explains a weight's size.

    That is the one that adds the most, or else the largest that stays inline.
    """
    kept = {form.candidate for form in forms}

    def weight(entry: Entry) -> tuple[bool, int, bool, int]:
        candidate, decision = entry.candidate, entry.decision
        added = max(decision.net_bytes, 0) if candidate.id in kept else 0
        return not decision.absorbed, added, bool(candidate.uses), candidate.result_bytes

    return max(entries, key=weight, default=None)


def _made_up_rows(
    measurement: Measurement, padding: _Account, rest: _Account
) -> tuple[WeightRow, ...]:
    padding.archive = sum(each.padding_bytes for each in measurement.archives)
    index = sum(each.overhead_bytes for each in measurement.archives) - padding.archive
    accounts = {PADDING: padding, UNATTRIBUTED: rest, METADATA: _Account(archive=index)}
    rows = []
    for row in measurement.rows:
        account = accounts.get(row.name, _Account())
        rows.append(
            WeightRow(
                name=row.name,
                id=row.name,
                made_up=True,
                file_bytes=account.file + (0 if account is rest else row.file_bytes),
                memory_bytes=account.memory,
                archive_bytes=account.archive,
                parameter_bytes=account.parameter,
                load_bytes=account.load,
            )
        )
    return tuple(sorted(rows, key=lambda row: row.name))
