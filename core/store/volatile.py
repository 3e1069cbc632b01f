"""What differs between two launches that train alike, and so is left out of every comparison."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from milepost.core.store.names import MACHINE_METRICS

_TIME = (
    "time times timing timings timer timestamp runtime walltime wallclock wall clock dt elapsed eta duration latency"
)
_UNITS = "sec secs second seconds ms msec millis us minute minutes mins hour hours gb gib mb mib"
_SPEED = "speed throughput perf sps fps tps ips wps ups mfu hfu flops tflops gflops"
_MACHINE = "util utilization utilisation mem memory vram ram rss allocated reserved gpu cpu cuda watts"
_USUAL_WORDS = frozenset(f"{_TIME} {_UNITS} {_SPEED} {_MACHINE}".split())
# These say that it is a result after all, as in `loss/time_embedding` or `memory_bank_norm`.
_RESULT_WORDS = frozenset(("loss", "acc", "accuracy", "norm", "reward", "return", "error"))
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def is_volatile(name: str, patterns: Iterable[str] = ()) -> bool:
    """Whether a curve or a variable reads the clock or the machine: by its usual name, or by one of `patterns`."""
    return _has_usual_name(name) or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def is_pickle(data: bytes | bytearray) -> bool:
    """Equal objects may be pickled to other bytes, by the order of a set or by which strings are shared."""
    return _PICKLE.match(data) is not None


@lru_cache(maxsize=4096)
def _has_usual_name(name: str) -> bool:
    if name.startswith(MACHINE_METRICS):
        return True
    words = [word.lower() for word in _WORD.findall(name)]
    if _RESULT_WORDS.intersection(words):
        return False
    is_per_second = len(words) > 1 and words[-1] == "s"  # As in `tok/s` and `step_s`.
    return is_per_second or "s/it" in name or bool(_USUAL_WORDS.intersection(words))
