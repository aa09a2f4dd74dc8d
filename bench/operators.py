"""Runs the operators' generators for a long time, and counts the outcomes.

    python -m bench.operators [PATTERN] [--cases 100] [--first 0] [--jobs 2] [--show]

PATTERN picks rows, such as `onnx/Conv$`, `tflite/` or `chain`. The same seeds give the same cases.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.generators import running
from tests.generators.catalog import ROWS, case
from tests.generators.running import GOOD, Outcome

_BATCH = 50


def _run(batch: list[tuple[str, int]]) -> list[tuple[Outcome, str]]:
    with tempfile.TemporaryDirectory() as folder:
        return list(running.run([case(*each) for each in batch], Path(folder)))


def main() -> int:
    """Prints each case that is not right, and a Markdown table of the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--cases", type=int, default=100, help="for each row")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--show", action="store_true", help="print each such case's model")
    parser.add_argument(
        "--unjudged", action="store_true", help="also those that the reference rejects"
    )
    args = parser.parse_args()
    rows = [row for row in ROWS if re.search(args.pattern, row)]
    wanted = [(row, seed) for row in rows for seed in range(args.first, args.first + args.cases)]
    batches = [wanted[start : start + _BATCH] for start in range(0, len(wanted), _BATCH)]
    counts: dict[str, Counter[Outcome]] = {}
    judged = Counter[str]()
    with ProcessPoolExecutor(args.jobs) as pool:
        for batch, outcomes in zip(batches, pool.map(_run, batches), strict=True):
            for (row, seed), (outcome, detail) in zip(batch, outcomes, strict=True):
                counts.setdefault(row.partition("/")[0], Counter())[outcome] += 1
                judged[row] += outcome is not Outcome.UNJUDGED
                if outcome not in GOOD or (args.unjudged and outcome is Outcome.UNJUDGED):
                    print(row, seed, outcome, " ".join(detail.split()), sep="\t", flush=True)
                    if args.show:
                        print(case(row, seed).description(), flush=True)
    print(f"\n| outcome | {' | '.join(counts)} |\n{'|---' * (len(counts) + 1)}|")
    for outcome in Outcome:
        print(f"| {outcome} | {' | '.join(f'{each[outcome]:,}' for each in counts.values())} |")
    fewest = ", ".join(f"{row} {count}" for row, count in judged.most_common()[:-6:-1])
    print(f"\n{len(rows)} rows. The fewest cases that were judged: {fewest}")
    return int(any(each[o] for each in counts.values() for o in Outcome if o not in GOOD))


if __name__ == "__main__":
    sys.exit(main())
