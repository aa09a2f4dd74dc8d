"""Calls a compiled module once, with arrays from .npy or .npz files."""

import argparse
import logging
from pathlib import Path

from hoistcheck.cli.run_arguments import add_call_arguments
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import atomic_output
from hoistcheck.support.text import printable

_log = logging.getLogger(__name__)
_MOST_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", type=Path, metavar="MODULE.vmfb")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the results by name in a .npz file, or the only one in a .npy file",
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="on a CPU (default: its cores, or 1 under 1 MB)"
    )
    add_call_arguments(
        parser.add_argument,
        function="the only one, or main",
        driver="by default the one that the module was compiled for; or a device URI",
        missing="Repeatable",
    )


def run(args: argparse.Namespace) -> int:
    import numpy as np

    from hoistcheck.calling.module import open_module
    from hoistcheck.runtime.array_files import given_arrays, write_npz

    if args.output and args.output.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"{args.output} is neither a .npy nor a .npz file. Name one of those.")
    claims.writes(args.output, "-o")
    way = "--parameters {}FILE"
    module = open_module(args.module, args.threads, args.driver, args.parameters, way)
    entry = module.function(args.function)
    is_single = bool(args.output) and args.output.suffix.lower() == ".npy"
    if is_single and len(entry.outputs) != 1:
        raise InputError(f"{entry.subject} has {len(entry.outputs)} results. Name a .npz file.")
    notes: list[str] = []
    arrays = given_arrays(entry.signature, args.input, entry.subject, notes)
    for note in notes:
        _log.info("%s", note)
    # An array comes in the module's own type, which a compiler flag may have narrowed.
    infos = ((entry.inputs[index], array) for index, array in arrays.items())
    results = entry.run({info.name: np.asarray(array, info.dtype) for info, array in infos})
    if args.output:
        with atomic_output(args.output, locked=False) as draft, draft.open("wb") as file:
            if is_single:
                np.save(file, next(iter(results.values())))
            else:
                write_npz(file, results)
    for name, array in results.items():
        first = array.ravel()[:_MOST_SHOWN].tolist()
        words = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in first]
        words += ["..."] if array.size > _MOST_SHOWN else []
        print(printable(" ".join([f"{name}: {array.dtype}{list(array.shape)}", *words])))
    return 0
