"""Choosing metrics by pattern, and which are worth a look when nobody says."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from milepost.core.errors import NotFoundError, suggest

_FIRST = ("loss/total_loss", "loss", "eval/fd", "eval/", "grad_norm", "ema/", "ct_schedule/stage", "ct_schedule/")
_BOOKKEEPING = (
    "profiler/",
    "system/",
    "param_count",
    "lr/",
    "amp/",
    "ct_schedule/kimg",
    "layer_grad/",
    "layer_update/",
)


def matching(names: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """The names that each pattern picks, in the patterns' order. A pattern is a name, a glob, or a group (`loss`)."""
    chosen: dict[str, None] = {}
    for pattern in patterns:
        group = pattern.removesuffix("/") + "/"
        found = [name for name in names if name == pattern]
        found = found or [name for name in names if fnmatchcase(name, pattern) or name.startswith(group)]
        if not found:
            raise NotFoundError(f"no metric matches {pattern!r}.{suggest(pattern, names)}")
        chosen.update(dict.fromkeys(found))
    return list(chosen)


def interesting(names: Sequence[str]) -> list[str]:
    """Losses, scores, grad norms, schedules and then a user's own metrics. Bookkeeping only if there is no other."""

    def rank(name: str) -> tuple[int, str]:
        return next((index for index, prefix in enumerate(_FIRST) if name.startswith(prefix)), len(_FIRST)), name

    return sorted([name for name in names if not name.startswith(_BOOKKEEPING)] or names, key=rank)
