"""Reports written by hand, and the check that every report in the tests goes through."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import jsonschema

from hoistcheck.analysis.records import Placement, Step
from hoistcheck.reporting.model.records import BuildReport, Chain, Choice, Report, WeightRow
from hoistcheck.runtime.records import Machine, Sample, WorkloadReport
from hoistcheck.runtime.statistics import median_interval

SCHEMA_FILE = Path(__file__).parents[2] / "docs" / "report.schema.json"
MADE_UP = ["[code]", "[metadata]", "[padding]", "[unattributed]"]
AWKWARD = (
    "<script>window.ran=1</script>",
    "</script><img src=x onerror=window.ran=1>",
    "[red]bold[/red]",
    "=1+1",
    "a|b\\|c",
    "权重.вес.وزن",
    "`*_x_* [a](b) &amp; $y$ ~~z~~ \"q\", 'r'",
    "[code]",
    "{{ 7*7 }}",
)
STEADY = (1.0, 1.01, 1.02, 0.99, 0.98, 1.03)


@cache
def _validator():
    return jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_text()))


def accounted(report):
    """Returns a report as JSON, having checked its schema and that its rows hold every byte."""
    document = report if isinstance(report, dict) else json.loads(json.dumps(report.to_json()))
    _validator().validate(document)
    for each in document["builds"]:
        rows = each["rows"]
        totals = {
            "file_bytes": each["file_bytes"],
            "memory_bytes": each["constants_bytes"],
            "parameter_bytes": each["parameter_bytes"],
            "load_bytes": each["load_bytes"],
            "source_bytes": each["weight_bytes"],
            "archive_bytes": sum(archive["file_bytes"] for archive in each["archives"]),
        }
        assert {key: sum(row[key] for row in rows) for key in totals} == totals
        assert all(row[key] >= 0 for row in rows for key in totals)
        assert [row["name"] for row in rows if row["made_up"]] == MADE_UP
        assert len({row["id"] for row in rows}) == len(rows)
    return document


def weight(name, side=100, placement="inline", rule=None):
    """A square i8 weight that is widened to f32."""
    source, narrow, wide = side * side, f"{side}x{side}xi8", f"{side}x{side}xf32"
    in_file, load = source * (4 if placement == "fold" else 1), 4 * source * (placement == "load")
    return WeightRow(
        name=name,
        id=f"name:{name}",
        file_bytes=in_file,
        load_bytes=load,
        memory_bytes=in_file + load,
        source_type=narrow,
        source_bytes=source,
        stored_type={"fold": wide, "load": f"{narrow} + {wide}", "inline": narrow}[placement],
        growth_bytes=in_file + load - source,
        placement=Placement(placement),
        rule=rule or ("bit-extension" if placement == "inline" else "default"),
        reason="widened" if placement == "inline" else "hoisted",
        candidate=f"of {name}",
    )


def build(policy, rows, times=STEADY, scratch=1000, **changes):
    made_up = [
        WeightRow(name=name, id=name, made_up=True, file_bytes=size, memory_bytes=0)
        for name, size in zip(MADE_UP, (5000, 900, 100, 0), strict=True)
    ]
    embedded, load = sum(r.file_bytes for r in rows), sum(r.load_bytes for r in rows)
    made = BuildReport(
        policy=policy,
        module="module.vmfb",
        file_bytes=embedded + 6000,
        embedded_bytes=embedded,
        parameter_bytes=0,
        load_bytes=load,
        scratch_bytes=scratch,
        constants_bytes=embedded + load,
        footprint_bytes=embedded + load + scratch,
        weight_bytes=sum(row.source_bytes for row in rows),
        rows=(*rows, *made_up),
        decisions=tuple(
            Choice(
                id=row.candidate,
                placement=row.placement,
                rule=row.rule,
                reason=row.reason,
                net_bytes=row.growth_bytes,
            )
            for row in rows
        ),
        formats=("embedded-elf-x86_64",),
        function="main",
        workloads=(WorkloadReport(name="main", function="main", scratch_bytes=scratch),),
        driver="local-sync",
        machine=Machine("Linux", "x86_64", "a CPU", 2, 1 << 30, "3.11"),
        samples=tuple(Sample(0.1, time, time, 5, None) for time in times),
        latency_seconds=median_interval(times) if times else None,
    )
    return replace(made, **changes)


def report(*builds, model="model.onnx", arguments=()):
    chains = {r.candidate: _chain(r) for each in builds for r in each.rows if r.candidate}
    made = Report(
        versions={"hoistcheck": "0.1.0"},
        model=model,
        arguments=arguments,
        builds=builds,
        candidates=tuple(chains.values()),
    )
    accounted(made)
    return made


def widening(*names, **options):
    """Stock folds weights that are 100, 200, ... wide, but for the last, which it makes at load."""
    sides = {name: 100 * number for number, name in enumerate(names, 1)}
    stock = [weight(n, side, "load" if n == names[-1] else "fold") for n, side in sides.items()]
    compact = [weight(name, side) for name, side in sides.items()]
    faster = [time / 2 for time in STEADY]
    return report(build("stock", stock), build("compact", compact, faster), **options)


def saved(path, made):
    path.write_text(json.dumps(made.to_json()))
    return path


def _chain(row):
    wide = row.source_type.replace("i8", "f32")
    steps = (
        Step("constant", row.source_type, row.source_bytes, name=row.name, cut=True),
        Step("linalg.generic (sitofp)", wide, 4 * row.source_bytes, (0,), widens=True),
    )
    return Chain(
        id=row.candidate,
        name=row.name,
        function="main",
        source_type=row.source_type,
        source_bytes=row.source_bytes,
        result_type=wide,
        result_bytes=4 * row.source_bytes,
        steps=steps,
    )
