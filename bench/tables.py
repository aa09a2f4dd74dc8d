"""The results of `bench.compare` as Markdown."""

import re
from pathlib import Path

from hoistcheck.support.files import write_text

ROOT = Path(__file__).parents[1]


def headline(results: list[dict]) -> str:
    head = ["model", "weights, MB", "stock IREE, MB", "hoistcheck, MB"]
    head += ["stock IREE, ms", "onnxruntime, ms", "hoistcheck, ms", "over onnxruntime"]
    rows = [
        [
            result["model"],
            _megabytes(result["weight_bytes"]),
            *(_megabytes(build["footprint_bytes"]) for build in result["builds"].values()),
            *_milliseconds(result, "1", "stock", "onnxruntime", "hoistcheck"),
            f"{result['latency']['1']['over_onnxruntime']['median']:.2f}",
        ]
        for result in results
    ]
    return _table(head, rows)


def latency(results: list[dict]) -> str:
    head = ["model", "stock IREE", "onnxruntime", "hoistcheck", "over onnxruntime"]
    head += ["two threads: onnxruntime", "hoistcheck", "over onnxruntime"]
    rows = [
        [
            result["model"],
            *_milliseconds(result, "1", "stock", "onnxruntime", "hoistcheck"),
            _ratio(result, "1"),
            *_milliseconds(result, "2", "onnxruntime", "hoistcheck"),
            _ratio(result, "2"),
        ]
        for result in results
    ]
    return _table(head, rows)


def memory(results: list[dict]) -> str:
    head = ["model", "weights", "constants", "made at load", "footprint", "compile, CPU s", "error"]

    def both(result: dict, key: str, show=_megabytes) -> str:
        return " → ".join(show(build[key]) for build in result["builds"].values())

    rows = [
        [
            result["model"],
            _megabytes(result["weight_bytes"]),
            *(both(result, f"{kind}_bytes") for kind in ("constants", "load", "footprint")),
            both(result, "compile_cpu_seconds", "{:.0f}".format),
            f"{result['error']:.0e}",
        ]
        for result in results
    ]
    return _table(head, rows)


def write_docs(results: list[dict]) -> None:
    """Replaces the tables that stand between `<!-- NAME -->` and `<!-- end -->`."""
    for page, name, table in (
        ("README.md", "bench.compare", headline(results)),
        ("docs/performance.md", "bench.compare latency", latency(results)),
        ("docs/performance.md", "bench.compare memory", memory(results)),
    ):
        pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        text = (ROOT / page).read_text(encoding="utf-8")
        write_text(ROOT / page, pattern.sub(f"\n{table}\n\n", text))


def _table(head: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f}"


def _milliseconds(result: dict, threads: str, *names: str) -> list[str]:
    return [f"{result['latency'][threads]['seconds'][name] * 1000:.1f}" for name in names]


def _ratio(result: dict, threads: str) -> str:
    ratio = result["latency"][threads]["over_onnxruntime"]
    return f"{ratio['median']:.2f} ({ratio['low']:.2f} to {ratio['high']:.2f})"
