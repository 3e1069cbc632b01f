"""What runs, metrics and artifacts may be called."""

import re
import unicodedata
from collections.abc import Collection

import xxhash

from milepost.core.errors import DamageError, UsageError

MAX_RUN_NAME_BYTES = 200
MAX_METRIC_NAME = 500
# Readings that depend on the clock or the machine. Every other metric is the same in every attempt.
MACHINE_METRICS = ("profiler/", "system/")
# DMD2 and its kin train a student and its critics by turns, so their total alternates between unrelated losses.
# These lead instead. They are known by name, so that this holds for runs of any age and without their code.
OWN_LOSSES = ("loss/vsd_loss", "loss/fake_score_loss", "loss/gan_loss_disc")
_STORED_NAME = re.compile(r"(\w[\w.-]{0,199})?", re.ASCII)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")


def is_plain(text: str) -> bool:
    return text.isprintable() or not any(unicodedata.category(one) in ("Cc", "Cs", "Zl", "Zp") for one in text)


def check_run_name(name: str) -> str:
    """A run's name is its folder's, so it must not lead anywhere else; `@` would read as a step."""
    if not isinstance(name, str) or not name or not is_plain(name) or len(name.encode()) > MAX_RUN_NAME_BYTES:
        raise UsageError(f"a run name is 1 to {MAX_RUN_NAME_BYTES} bytes of printable text, not {name!r:.80}")
    if re.search(r"[/\\@]|^[-.\s]|\s$", name):
        raise UsageError(
            f"{name!r} cannot name a run: no / \\ or @, no . or - at the start, and no space at either end"
        )
    return name


def is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def natural_order(name: str) -> list[str | int]:
    """A key that sorts `layer2` before `layer10`."""
    parts: list[str | int] = re.split(r"([0-9]+)", name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def spaced(name: str) -> str:
    """The words and numbers of a name, in lower case: `Val/topAcc_5` becomes `val top acc 5`."""
    return " ".join(_WORD.findall(name)).lower()


def own_losses_first(name: str) -> int:
    """A key that sorts the student's and the critics' losses before all other metrics."""
    if name in OWN_LOSSES:
        return OWN_LOSSES.index(name)
    return len(OWN_LOSSES)


def check_metric_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_METRIC_NAME or not is_plain(name):
        raise UsageError(f"a metric name is 1 to {MAX_METRIC_NAME} characters of printable text, not {name!r:.80}")
    return name


def check_metric_names(names: Collection[str], checked: set[str]) -> None:
    """Check those that are not in `checked` yet, and add them to it."""
    if not checked.issuperset(names):
        checked.update(check_metric_name(name) for name in names if name not in checked)


def check_stored_name(name: str, where: object) -> None:
    """A fork makes file names of some words in its parent's records, so none of them may lead anywhere."""
    if not _STORED_NAME.fullmatch(name):
        raise DamageError(f"{where} is damaged: a record names {name!r:.80}, which is no plain file name")


def artifact_file_name(name: str) -> str:
    """The name itself if it is a harmless file name; otherwise a harmless one that no other name maps to."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-100:].lstrip(".")
    if safe == name and safe:
        return name
    return f"{xxhash.xxh3_64_hexdigest(name.encode(errors='backslashreplace'))}-{safe}"
