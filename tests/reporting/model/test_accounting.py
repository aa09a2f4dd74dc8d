"""Where the compiler's IR and the files disagree."""

from dataclasses import replace

import pytest

from hoistcheck.analysis.records import Analysis, Root, Storage, Stored
from hoistcheck.artifacts.records import Row
from hoistcheck.policy.plan import Plan
from hoistcheck.reporting.model.accounting import Parameter, weight_rows
from hoistcheck.reporting.render.summary import answer
from hoistcheck.runtime.records import ArchiveUse
from hoistcheck.toolchain.targets import TargetKind
from tests.reporting.support import MADE_UP, build, report


def tensor(name, size, key=None):
    kind = f"{size}xi8"
    return Stored(
        name=name,
        storage=Storage.EMBEDDED,
        type=kind,
        bytes=size,
        key=key or f"data:{name}",
        source_type=kind,
        source_bytes=size,
    )


def account(stored, embedded, parameters=(), archives=()):
    roots = tuple(Root(each.name, each.type, each.bytes, each.key) for each in stored if each.name)
    analysis = Analysis(candidates=(), roots=roots, target=TargetKind.CPU, threshold=0)
    plan = Plan(model="m", policy="p", flags=(), analysis=analysis, entries=())
    used = sum(each.used_bytes for each in parameters)
    measured = build(
        "p",
        [],
        file_bytes=embedded + 60,
        embedded_bytes=embedded,
        parameter_bytes=used,
        constants_bytes=embedded + used,
        weight_bytes=analysis.weight_bytes,
        archives=archives,
    )
    bare = tuple(map(Row, MADE_UP, (30, 20, 10, embedded), (0,) * 4))
    rows = weight_rows(replace(measured, rows=bare), plan, stored, parameters)
    return report(replace(measured, rows=rows))


@pytest.mark.parametrize(
    ("embedded", "expected"),
    [
        (1152, (1000, 100, 10 + 52, 0)),
        (5000, (1000, 100, 10 + 52, 3848)),
        (1024, (1000, 0, 10 + 24, 0)),
        (0, (0, 0, 10, 0)),
    ],
)
def test_only_alignment_counts_as_padding(embedded, expected):
    made = account([tensor("small", 100), tensor("large", 1000)], embedded)
    sizes = {row.name: row.file_bytes for row in made.builds[0].rows}
    assert tuple(sizes[n] for n in ("large", "small", "[padding]", "[unattributed]")) == expected


def test_the_answer_says_what_could_not_be_traced():
    made = account([tensor("w", 64), tensor(None, 640)], 704)
    assert "640 B could not be traced to a weight." in answer(made).detail


def test_an_exported_resource_keeps_its_name():
    stored = [tensor("w", 640, "resource:blob"), tensor("stays", 64)]
    exported = [Parameter("__hoisted_0", ("data:other",), 640, 640)]
    made = account(stored, 64, exported, (ArchiveUse("a.irpa", "", 4096, 640, 3456, 3200),))
    sizes = {row.name: (row.file_bytes, row.archive_bytes) for row in made.builds[0].rows}
    assert (sizes["w"], sizes["stays"], sizes["[metadata]"]) == ((0, 640), (64, 0), (20, 256))
