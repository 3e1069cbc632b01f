"""What differs between two launches that train alike, and so is left out of every comparison."""

import re
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from milepost.core.store.names import MACHINE_METRICS
from milepost.core.store.records import AttemptRecord

# Whatever follows these is a reading, even `timing_s/reward`. The last is Lightning's.
_GROUPS = (*MACHINE_METRICS, "time/", "timing/", "timing_s/", "timings/", "timer/", "timers/", "DeviceStatsMonitor")
_TIME = "time times timing timings timer timestamp runtime walltime wallclock clock dt elapsed eta duration latency"
_SPEED = "speed throughput perf sps fps tps ips wps ups mfu hfu flops tflops gflops"
_MACHINE = "util utilization utilisation mem memory vram ram rss allocated reserved gpu cpu cuda watts"
_USUAL_WORDS = frozenset(f"{_TIME} {_SPEED} {_MACHINE}".split())
# These count only where a unit stands, as in `step_ms` and `ms/step`, and not in `mb_size` or `second_moment`.
_UNITS = "s|secs?|seconds?|ms|msec|millis|us|minutes?|mins|hours?|gb|gib|mb|mib|wall"
_UNIT = re.compile(rf"\b(?:{_UNITS})(?: /| per\b|$)")
# These say that it is a result after all, as in `loss/time` or `bbox_mAP_s`.
_RESULTS = "loss acc accuracy norm reward return error score ppl perplexity mse rmse mae ssim psnr ap ar iou lr"
_RESULT_WORDS = frozenset(_RESULTS.split())
_LOOKALIKES = re.compile(
    r"\b(?:eta (?:min|max)|time (?:steps?|emb\w*)|episode duration|replay memory|memory bank|codebook util\w*)\b"
)
_WORD = re.compile(r"[A-Z]iB|[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|/")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def is_volatile(name: str, patterns: Iterable[str] = ()) -> bool:
    """Whether a curve or a variable reads the clock or the machine: by its usual name, or by one of `patterns`."""
    return _has_usual_name(name) or matches(name, patterns)


def is_compared(name: str, patterns: Iterable[str]) -> bool:
    """Whether a replay holds this curve to the record."""
    return not name.startswith(MACHINE_METRICS) and not is_volatile(name, patterns)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob, or else the name itself, which may have brackets."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def volatile_patterns(attempts: Iterable[AttemptRecord]) -> list[str]:
    """All that any of these attempts gave to `start(volatile=…)`."""
    return sorted({pattern for attempt in attempts for pattern in attempt.volatile})


def is_clock_reading(value: object) -> bool:
    """Whether a variable holds a time of the last hour, whatever it is called."""
    if not isinstance(value, float) or value == round(value, 3):
        return False
    return any(max(now - 3600, now / 2) < value <= now for now in (time.time(), time.monotonic()))


def is_pickle(data: bytes | bytearray) -> bool:
    """Equal objects may be pickled to other bytes, by the order of a set or by which strings are shared."""
    return _PICKLE.match(data) is not None


@lru_cache(maxsize=4096)
def _has_usual_name(name: str) -> bool:
    if name.startswith(_GROUPS):
        return True
    spaced = " ".join(_WORD.findall(name)).lower()  # `train/stepTime(ms)` becomes `train / step time ms`.
    words = _LOOKALIKES.sub("", spaced).split()
    if _RESULT_WORDS.intersection(words):
        return False
    has_unit = spaced != "s" and _UNIT.search(spaced) is not None
    return has_unit or bool(_USUAL_WORDS.intersection(words))
