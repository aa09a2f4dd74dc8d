"""Runs sweep.toml on the benchmark models. Arguments go to `hoistcheck experiment`."""

import sys
from pathlib import Path

from bench import models
from hoistcheck import cli
from hoistcheck.tuning.experiment_file import read_grid

SWEEP = Path(__file__).with_name("sweep.toml")


def main() -> int:
    built = [models.get(Path(model.path).stem) for model in read_grid(SWEEP).models]
    return cli.main(["experiment", str(SWEEP), f"--models={built[0].path.parent}", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
