"""What `milepost check` and the launches that it makes of a command tell each other."""

import os
from pathlib import Path

import msgspec

from milepost.core.store.files import write_file

VARIABLE = "_MILEPOST_CHECK"


class Outcome(msgspec.Struct):
    """How far a launch got before it killed itself."""

    run: str
    first: int
    last: int
    epochs_ended: int
    loop_ended: bool


class Trial(msgspec.Struct):
    """Launch 1 records. A later one resumes that from the step `resume`, or else starts afresh as its twin."""

    folder: str
    steps: int
    number: int
    resume: int | None = None

    @property
    def scratch(self) -> Path:
        return Path(self.folder)

    @property
    def is_twin(self) -> bool:
        return self.number > 1 and self.resume is None

    @property
    def first_root(self) -> Path:
        return self.scratch / "first"

    @property
    def root(self) -> Path:
        return self.scratch / "twin" if self.is_twin else self.first_root

    def environment(self) -> dict[str, str]:
        return {**os.environ, VARIABLE: msgspec.json.encode(self).decode()}

    def report(self, outcome: Outcome) -> None:
        write_file(self._outcome_path, msgspec.json.encode(outcome))

    def outcome(self) -> Outcome | None:
        if not self._outcome_path.exists():
            return None
        return msgspec.json.decode(self._outcome_path.read_bytes(), type=Outcome)

    @property
    def _outcome_path(self) -> Path:
        return self.scratch / f"outcome-{self.number}.json"


def current_trial() -> Trial | None:
    """The one that this process is part of."""
    if VARIABLE not in os.environ:
        return None
    return msgspec.json.decode(os.environ[VARIABLE], type=Trial)
