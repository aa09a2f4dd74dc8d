"""Writes the manual's list of operators from the two tables.

python -m tools.operators
"""

from pathlib import Path

from hoistcheck.frontend.onnx import rows as onnx_rows
from hoistcheck.frontend.tflite import rows as tflite_rows

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
START = "<!-- `python -m tools.operators` writes the rest of this page. -->\n"
_MICROSOFT = "com.microsoft."


def _listed(names) -> str:
    spelled = (f"*{n.removeprefix(_MICROSOFT)}*" if _MICROSOFT in n else n for n in sorted(names))
    return ", ".join(spelled)


def _section(title: str, rows, more: dict) -> list[str]:
    families = {name: list(family.ROWS) for name, family in rows.FAMILIES.items()} | more
    refused: dict[str, list[str]] = {}
    for name, row in rows.TABLE.items():
        if row.refuses:
            refused.setdefault(row.refuses, []).append(name)
    return [
        f"\n## {title}\n\n| kind | operators |\n|---|---|",
        *(f"| {kind} | {_listed(names)} |" for kind, names in families.items()),
        "\n| operator | refused forms |\n|---|---|",
        *sorted(f"| {_listed(names)} | {forms} |" for forms, names in refused.items()),
    ]


def page() -> str:
    """Returns the page as it should be."""
    lines = _section("ONNX", onnx_rows, {})
    lines += _section("TFLite", tflite_rows, {"control and state": tflite_rows.CONTROL})
    return PAGE.read_text().partition(START)[0] + START + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
