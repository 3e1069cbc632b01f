"""What a command of Milepost's orders a launch of the user's command to do, and what it hears back.

An order travels in one private variable. `core/run/opening/ordered.py` applies it to the one run that it is for.
"""

import os
from pathlib import Path

import msgspec

from milepost.core.store.files import write_file
from milepost.core.store.records import Position

VARIABLE = "_MILEPOST_ORDER"


class Outcome(msgspec.Struct):
    """How far a launch under `milepost check` got before it killed itself."""

    run: str
    first: int
    last: int
    epochs_ended: int
    loop_ended: bool


class CheckOrder(msgspec.Struct, tag="check"):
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

    def report(self, outcome: Outcome) -> None:
        write_file(self._outcome_path, msgspec.json.encode(outcome))

    def outcome(self) -> Outcome | None:
        if not self._outcome_path.exists():
            return None
        return msgspec.json.decode(self._outcome_path.read_bytes(), type=Outcome)

    @property
    def _outcome_path(self) -> Path:
        return self.scratch / f"outcome-{self.number}.json"


class SweepOrder(msgspec.Struct, tag="sweep"):
    """The script's run is to be the run `trial` under `root`. With `share`, it pauses after that share of its steps."""

    root: str
    sweep: str
    trial: str
    values: dict[str, str]
    metric: str
    resume_command: str
    fork: str | None = None
    first: int = 0  # The step of the fork.
    share: float | None = None
    length: int | None = None  # Its last step, if the script's loop is not to say.
    run: str | None = None  # What the script calls that run, if the user has said.
    parent: str | None = None
    runs_before: int = 0  # How many others the script is known to open before it.


class Reached(msgspec.Struct):
    """How far a launch under `milepost replay` got, and how many of its points the record has confirmed."""

    step: int
    failure: str = ""  # The class of the exception that has ended it in or after that step.
    divergence: str = ""
    matched: int = 0
    last_matched: int = 0  # The step of the last such point.


class ReplayOrder(msgspec.Struct, tag="replay"):
    """Re-execute the run in the folder `run` from `start` to `end`, and keep what is new from `first` to `last`."""

    folder: str
    run: str
    runs_before: int  # How many others its script had opened by then.
    start: Position
    start_path: str
    first: int
    last: int
    end: Position

    @property
    def scratch(self) -> Path:
        return Path(self.folder)

    @property
    def additions_path(self) -> Path:
        return self.scratch / "additions"

    @property
    def report_path(self) -> Path:
        return self.scratch / "reached.json"

    def report(self, reached: Reached) -> None:
        write_file(self.report_path, msgspec.json.encode(reached))

    def reached(self) -> Reached | None:
        if not self.report_path.exists():
            return None
        return msgspec.json.decode(self.report_path.read_bytes(), type=Reached)


Order = CheckOrder | ReplayOrder | SweepOrder


def order_variable(order: Order) -> dict[str, str]:
    return {VARIABLE: msgspec.json.encode(order).decode()}


def current_order() -> Order | None:
    """The one that this process was launched with."""
    if VARIABLE not in os.environ:
        return None
    order: Order = msgspec.json.decode(os.environ[VARIABLE], type=Order)
    return order


def scratch_folder() -> Path | None:
    """Where this process puts what it would leave behind, if its steps are only for comparing. Else None."""
    order = current_order()
    if isinstance(order, CheckOrder | ReplayOrder):
        return order.scratch
    return None
