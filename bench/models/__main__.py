"""Builds the benchmark models that are not in the cache yet, and lists them."""

import argparse
import logging
import sys

from bench.models import MODELS, get
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.support.units import format_size


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(MODELS)}")
    names = parser.parse_args().names or MODELS
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bench").setLevel(logging.INFO)
    try:
        for model in map(get, names):
            dims = "".join(f" --dim {name}={size}" for name, size in model.dims.items())
            weights = format_size(model.weight_bytes)
            print(f"{model.name:<16}{weights:>9}  {model.path}{dims}", flush=True)
    except HoistcheckError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status
    return 0


if __name__ == "__main__":
    sys.exit(main())
