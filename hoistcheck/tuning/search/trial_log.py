"""The trial log: one JSON object a line, only ever appended to.

Each line names its study, a digest of the model, the flags, the tools, the inputs and the machine.
A run takes up the lines of its own study and passes over the rest.
"""

import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hoistcheck.support.errors import InputError
from hoistcheck.support.files import check_version
from hoistcheck.support.text import decode
from hoistcheck.tuning.records import Trial

VERSION = 1

_log = logging.getLogger(__name__)
_KEY = "hoistcheck_trial_log"
_START = f'{{"{_KEY}"'
_TRIAL = TypeAdapter(Trial)


@dataclass(frozen=True)
class TrialLog:
    """One study's part of a log. Without a path, nothing is kept."""

    path: Path | None = None
    study: str = ""
    goal: str = ""
    """A digest of the limits and time-outs, which a later run may change."""

    def read(self) -> tuple[list[Trial], int]:
        """Returns the study's trials, and how many of them were made for this goal.

        A failure under another goal is left out, as a longer time-out may mend it.
        """
        trials: dict[str, Trial] = {}
        own, foreign = set(), 0
        for record in self._records():
            if record.get("study") != self.study:
                foreign += 1
                continue
            try:
                trial = _TRIAL.validate_python(record.get("trial"))
            except ValueError:
                _log.warning("%s has a damaged trial, which is made again.", self.path)
                continue
            if record.get("goal") == self.goal:
                own.add(trial.fingerprint)
            if trial.ok or trial.fingerprint in own:
                trials.setdefault(trial.fingerprint, trial)
        if trials:
            _log.info("resuming with %d trials from %s", len(trials), self.path)
        elif foreign:
            _log.info("%s is of other models, flags, inputs, tools or machines", self.path)
        return list(trials.values()), len(own)

    def append(self, trial: Trial) -> None:
        """Adds a trial, and returns once it is on the disk."""
        if not self.path:
            return
        record = {_KEY: VERSION, "study": self.study, "goal": self.goal, "trial": asdict(trial)}
        with self.path.open("a+b", buffering=0) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write((b"\n" if torn else b"") + json.dumps(record).encode() + b"\n")
            if self.path.is_file():
                os.fsync(file.fileno())

    def _records(self) -> list[dict[str, Any]]:
        if not self.path:
            return []
        try:
            is_new = not self.path.exists()
            # Opened as it will be later, so that a log that cannot be written costs no trial.
            with self.path.open("a+b") as file:
                file.seek(0)
                data = decode(file.read(), "replace").lstrip()
            if is_new:
                self.path.resolve().unlink()
        except OSError as error:
            raise InputError(
                f"cannot keep the trial log in {self.path}: {error.strerror or error}. "
                "Name another file with --log."
            ) from None
        if not _START.startswith(data.partition("\n")[0][: len(_START)]):
            raise InputError(f"{self.path} is not a trial log. Name another file with --log.")
        records = []
        for line in data.splitlines():
            try:
                record = json.loads(line)
                version = int(record[_KEY])
            except (ValueError, TypeError, KeyError):
                continue  # A run was killed while it wrote this line.
            check_version(self.path, version, VERSION, "name another file with --log")
            records.append(record)
        return records
