"""Shows or clears the cache of IR, modules and layers' timings that tune and experiment keep."""

import argparse
import json

from hoistcheck.support.text import printable
from hoistcheck.support.units import format_size
from hoistcheck.tuning.executors.cache import Cache
from hoistcheck.version import tool_versions

_SCHEMA = 1
_KINDS = {"ir": "lowered IR", "module": "compiled modules", "layer": "layers' timings"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--json", action="store_true", help="print what it holds as JSON")


def run(args: argparse.Namespace) -> int:
    cache = Cache.from_environment()
    folder = printable(str(cache.folder))
    if args.action == "clear":
        removed = cache.clear()
        if not args.json:
            freed = format_size(sum(entry.bytes for entry in removed))
            print(f"Removed {_entries(len(removed))}, {freed}, from {folder}.")
            return 0
    entries = cache.entries()
    sizes = {kind: [entry.bytes for entry in entries if entry.kind == kind] for kind in _KINDS}
    total = sum(entry.bytes for entry in entries)
    if args.json:
        document = {
            "schema": _SCHEMA,
            "versions": tool_versions(),
            "folder": str(cache.folder),
            "enabled": cache.enabled,
            "limit_bytes": cache.limit,
            "bytes": total,
            "kinds": {kind: {"entries": len(s), "bytes": sum(s)} for kind, s in sizes.items()},
        }
        print(json.dumps(document, indent=2))
        return 0
    print(folder + ("" if cache.enabled else " (turned off by HOISTCHECK_NO_CACHE)"))
    for kind, label in _KINDS.items():
        print(f"{label:<18}{format_size(sum(sizes[kind])):>10}  {_entries(len(sizes[kind]))}")
    print(f"{'total':<18}{format_size(total):>10}  of at most {format_size(cache.limit)}")
    return 0


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
