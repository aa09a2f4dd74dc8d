"""Runs the command line as `python -m hoistcheck`."""

import sys

from hoistcheck.cli import main

if __name__ == "__main__":
    sys.exit(main())
