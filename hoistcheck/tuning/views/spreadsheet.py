"""Results as CSV."""

import csv
import io
from collections.abc import Sequence

from hoistcheck.reporting.render.spreadsheet import inert
from hoistcheck.tuning.records import Tuning

_FIGURES = ("file_bytes", "constants_bytes", "footprint_bytes", "latency_seconds")


def to_csv(tunings: Sequence[Tuning]) -> str:
    """Returns a row for each trial. An experiment's options each have a column."""
    rows = []
    for tuning in tunings:
        for trial in tuning.trials:
            interval, ratio = trial.interval, trial.ratio and trial.ratio.interval
            rows.append(
                {"model": tuning.model, "trial": trial.name, "status": str(trial.status)}
                | {name: getattr(trial, name) for name in _FIGURES}
                | {f"latency_{end}": getattr(interval, end, None) for end in ("low", "high")}
                | {"ratio": ratio.median if ratio else 1 if interval else None}
                | {f"ratio_{end}": getattr(ratio, end, None) for end in ("low", "high")}
                | {
                    "front": str(trial.name in tuning.front).lower(),
                    "output_error": trial.output_error,
                }
                | {"flags": " ".join(trial.recipe.flags), "failure": trial.failure}
                | trial.recipe.axes
            )
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    lines: list[Sequence[object]] = [
        columns,
        *([row.get(column) for column in columns] for row in rows),
    ]
    csv.writer(text).writerows([inert(cell) for cell in line] for line in lines)
    return text.getvalue()
