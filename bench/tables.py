"""The results of `bench.compare` as Markdown and as a plot."""

import re
from pathlib import Path

from hoistcheck.support.files import write_text

DOCS = Path(__file__).parents[1] / "docs"

_COLOURS = {
    "stock": "#555555",
    "hoisting off": "#b9b9b9",
    "threshold 0": "#9db7d5",
    "threshold 0, fused": "#4a7fb5",
    "hoistcheck": "#d9661f",
}


def details(results: list[dict]) -> str:
    """Returns a row for each build of each case, with a latency column for each driver."""
    drivers = list(dict.fromkeys(result["driver"] for result in results))
    head = ["model (weights)", "build", "constants", "footprint", "RSS", "load, ms", "compile, s"]
    head += [f"{driver}, ms (over stock)" for driver in drivers]
    rows = [head, ["---"] * 2 + ["--:"] * (len(head) - 2)]
    for case in dict.fromkeys(result["case"] for result in results):
        runs = {result["driver"]: result for result in results if result["case"] == case}
        first = next(iter(runs.values()))
        label = f"**{case}** ({_megabytes(first['weight_bytes'])})"
        for name, build in (first["builds"] | {"onnxruntime": first["onnxruntime"]}).items():
            sizes = [_megabytes(build.get(f"{k}_bytes")) for k in ("constants", "footprint", "rss")]
            compiling = f"{build['compile_seconds']:.0f}" if "compile_seconds" in build else ""
            latencies = [_latency(runs[d], name) if d in runs else "" for d in drivers]
            cells = [name, *sizes, f"{build['load_seconds'] * 1000:.0f}", compiling, *latencies]
            rows.append([label, *(f"**{c}**" if name == "hoistcheck" else c for c in cells)])
            label = ""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:.1f}"


def _latency(result: dict, name: str) -> str:
    build = result["builds"].get(name, result["onnxruntime"])
    text = f"{build['latency_seconds']['median'] * 1000:.1f}"
    if name in ("stock", "onnxruntime"):
        return text
    ratio = build["over_stock"]
    return f"{text} ({ratio['median']:.2f}; {ratio['low']:.2f} to {ratio['high']:.2f})"


def write_docs(results: list[dict]) -> None:
    """Replaces the table in docs/performance.md, and draws the plot."""
    page = DOCS / "performance.md"
    table = f"<!-- bench.compare -->\n{details(results)}\n<!-- end -->"
    pattern = re.compile(r"<!-- bench\.compare -->.*?<!-- end -->", re.DOTALL)
    write_text(page, pattern.sub(lambda _: table, page.read_text()))
    _plot([result for result in results if result["driver"] == "local-sync"])


def _plot(results: list[dict]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.75 * len(results) + 1.2), layout="constrained")
    memory, latency = figure.subplots(1, 2, sharey=True)
    height = 0.8 / len(_COLOURS)
    for row, result in enumerate(results):
        for slot, (name, build) in enumerate(result["builds"].items()):
            y = row + (slot - (len(result["builds"]) - 1) / 2) * height
            style = {"height": height, "color": _COLOURS[name], "label": name if row == 0 else None}
            memory.barh(y, build["footprint_bytes"] / result["weight_bytes"], **style)
            ratio = build["over_stock"]
            spread = [[ratio["median"] - ratio["low"]], [ratio["high"] - ratio["median"]]]
            latency.barh(y, ratio["median"], xerr=spread, error_kw={"linewidth": 0.8}, **style)
    memory.set_yticks(range(len(results)), [result["case"] for result in results])
    memory.invert_yaxis()
    memory.set_xlabel("footprint over the weights")
    latency.set_xlabel("latency over stock's, with 95% intervals")
    for axes in (memory, latency):
        axes.axvline(1, color="black", linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*memory.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    (DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS / "images" / "performance.png", dpi=90, metadata={"Software": None})
