"""What `--set` asks for, and how its values get into the command."""

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.core.errors import UsageError, suggest
from milepost.core.store.names import is_plain
from milepost.core.store.plain_data.redaction import redact_argument, redact_command
from milepost.core.store.sweeps import Trial

MAX_TRIALS = 1000
NAME_KEY = "trial"  # Its placeholder stands for the trial's name, unless it is a setting.

_KEY = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_KEY}\}})\}}|\{{({_KEY})\}}")  # `{{lr}}` stands for the text `{lr}`.
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(:log)?")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def text(self, value: float) -> str:
        """With few digits, but enough to tell a thousand values of the range apart."""
        if self.is_whole:
            return str(int(value))
        digits = 4 + max(math.floor(math.log10(max(-self.low, self.high) / (self.high - self.low))), 0)
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


Setting = Range | tuple[str, ...]


def split_settings(texts: Iterable[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for text in texts:
        key, equals, values = text.partition("=")
        if not equals or not re.fullmatch(_KEY, key):
            raise UsageError(f"--set takes KEY=A,B,… or KEY=LOW..HIGH, not {redact_argument(text)!r:.80}")
        if key in settings:
            raise UsageError(f"--set names {key!r} twice. Give all its values at once: {key}=A,B")
        settings[key] = values
    return settings


def parse_setting(key: str, text: str) -> Setting:
    if re.match(rf"{_NUMBER}\.\.", text):
        return _parse_range(key, text)
    values = _split(text)
    if not all(values) or not is_plain(text):
        raise UsageError(f"--set {key} has a value that is empty, or no printable text")
    if len(set(values)) < len(values):
        raise UsageError(f"--set {key} has a value twice. To repeat a setting, sweep a seed beside it")
    return tuple(values)


def _parse_range(key: str, text: str) -> Range:
    match = _RANGE.fullmatch(text)
    if match is None:
        raise UsageError(f"--set {key}={text:.80} is no range. Write LOW..HIGH or LOW..HIGH:log")
    low = float(match[1])
    high = float(match[2])
    if not low < high or not math.isfinite(high - low):
        raise UsageError(f"--set {key}={text:.80} must go from a lower number to a higher one")
    if match[3] and low <= 0:
        raise UsageError(f"--set {key}={text:.80} is logarithmic, so it must begin above 0")
    is_whole = all(end.lstrip("+-").isdigit() for end in (match[1], match[2]))
    return Range(low, high, bool(match[3]), is_whole)


def _split(text: str) -> list[str]:
    r"""At each comma, unless it lies within brackets or is written `\,`."""
    has_pairs = sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))
    values = [""]
    depth = 0
    for piece in re.findall(r"\\,|.", text, re.DOTALL):
        if has_pairs:
            depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece[-1]
    return values


def placeholders(command: Sequence[str]) -> set[str]:
    return {match[2] for word in command for match in _PLACEHOLDER.finditer(word) if match[2]}


def filled(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """In one pass, so that a value is never searched for placeholders itself."""
    return [_PLACEHOLDER.sub(lambda match: match[1] or values.get(match[2], match[0]), word) for word in command]


def command_of(trial: Trial, command: Sequence[str]) -> list[str]:
    return filled(command, {NAME_KEY: trial.name, **trial.values})


def escaped(command: Sequence[str]) -> list[str]:
    """Words that `filled` turns into these."""
    return [re.sub(rf"\{{{_KEY}\}}", r"{\g<0>}", word) for word in command]


def continuing(root: Path, sweep: str, trial: str, command: Sequence[str]) -> str:
    """A shell's line that runs a trial on to its end. `command` has the trial's values in it."""
    program = ["milepost"] if shutil.which("milepost") else [sys.executable, "-m", "milepost"]
    words = [*program, "sweep", sweep, "--continue", trial]
    if root != Path(os.path.abspath("runs")) or os.environ.get("MILEPOST_ROOT"):
        words += ["--root", str(root)]
    return shlex.join([*words, "--", *escaped(redact_command(command))])


def refuse_unknown(command: Sequence[str], keys: Iterable[str]) -> None:
    known = {*keys, NAME_KEY}
    for key in sorted(placeholders(command) - known):
        raise UsageError(
            f"the command has {{{key}}}, which no --set names.{suggest(key, known)} "
            f"To pass those braces on as they are, write {{{{{key}}}}}"
        )


def check_command(command: Sequence[str], settings: Mapping[str, Setting]) -> None:
    refuse_unknown(command, settings)
    for key in sorted(settings.keys() - placeholders(command)):
        raise UsageError(f"the command has no {{{key}}}, so --set {key} would change nothing")
    stored = redact_command(command)
    for key, setting in settings.items():
        is_secret = key not in placeholders(stored)
        if not isinstance(setting, Range):
            for value in setting:
                values = {key: value}
                is_secret |= redact_argument(f"{key}={value}") != f"{key}={value}"
                is_secret |= redact_command(filled(command, values)) != filled(stored, values)
        if is_secret:
            raise UsageError(
                f"--set {key} looks like a secret, and a sweep stores its values. Sweep names that the script looks up"
            )
