"""The results of `bench.compare` as Markdown."""

import re
from pathlib import Path

from bench.turns import DEFAULTS
from hoistcheck.support.files import write_text

ROOT = Path(__file__).parents[1]
_OURS = "compact", "fast"


def headline(results: list[dict]) -> str:
    head = ["model", "weights, MB", "RSS, MB: stock IREE", "onnxruntime", "hoistcheck"]
    head += ["ms: stock IREE", "onnxruntime", "`compact`", "`fast`"]
    rows = [
        [
            result["model"],
            _megabytes(result["weight_bytes"]),
            _megabytes(result["builds"]["stock"]["rss_bytes"]),
            _megabytes(result["peer_rss_bytes"]),
            _megabytes(result["builds"]["compact"]["rss_bytes"]),
            *_milliseconds(result, "1", "stock", "peer", *_OURS),
        ]
        for result in results
    ]
    return _table(head, rows)


def latency(results: list[dict], threads: str = "1") -> str:
    head = ["model", "onnxruntime's defaults, ms", "at its fastest, ms", "`compact`", "`fast`"]
    rows = [
        [
            result["model"],
            *_milliseconds(result, threads, DEFAULTS, "peer"),
            *(_ratio(result, threads, policy) for policy in _OURS),
        ]
        for result in results
    ]
    return _table(head, rows)


def memory(results: list[dict]) -> str:
    head = ["model", "weights", "constants", "made at load", "footprint", "compile, CPU s"]
    head += ["error", "under `fast`"]

    def both(result: dict, key: str, show=_megabytes) -> str:
        return " → ".join(show(result["builds"][policy][key]) for policy in ("stock", "compact"))

    def error(build: dict | None) -> str:
        return f"{build['error']:.2g}" if build else ""

    rows = [
        [
            result["model"],
            _megabytes(result["weight_bytes"]),
            *(both(result, f"{kind}_bytes") for kind in ("constants", "load", "footprint")),
            both(result, "compile_cpu_seconds", "{:.0f}".format),
            *(error(result["builds"].get(policy)) for policy in _OURS),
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
    seconds = result["latency"][threads]["seconds"]
    return [f"{seconds[name] * 1000:.1f}" if name in seconds else "" for name in names]


def _ratio(result: dict, threads: str, policy: str) -> str:
    ratio = result["latency"][threads]["over_peer"].get(policy)
    return f"{ratio['median']:.2f} ({ratio['low']:.2f} to {ratio['high']:.2f})" if ratio else ""
