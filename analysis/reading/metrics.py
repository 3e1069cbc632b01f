"""Choosing metrics by pattern, and which are worth a look when nobody says."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from milepost.core.errors import NotFoundError, listed, suggest
from milepost.core.store.names import natural_order, own_losses_first, spaced
from milepost.core.store.volatile import is_volatile

# The patterns are for a name as `spaced` gives it.
_HELD_OUT = r"(?=.*\b(?:val|valid|validation|eval|evaluation|test|dev)\b)"
_LOSS = r"(?=.*\b(?:loss|losses|nll|bpb|bpd)\b)"
_SCORE = (
    r"(?=.*\b(?:acc|accuracy|top [15]|f 1|auc|auroc|precision|recall|m ?ap|m?io ?u|dice|fd|fid|kid|psnr|ssim|lpips"
    r"|ppl|perplexity|bleu|rouge|wer|cer|exact match|mse|rmse|mae|error|score|reward|rew|return|success)\b)"
)
_RANKS = tuple(
    map(
        re.compile,
        (
            r"(?:(?:total|train|training|loss|step|epoch|batch) )*loss(?: (?:total|train|training|step|epoch))*$",
            _HELD_OUT + _LOSS,
            r"eval fd$",
            _HELD_OUT + _SCORE,
            _LOSS,
            _SCORE,
            _HELD_OUT,
            r"(?:train )?grad norm\b",
            r"ema ",
            r"ct schedule stage$",
            r"ct schedule ",
            r"(?!.*\b(?:step|epoch|iter|iteration)$)",  # All else but counters, whose curves are straight lines.
        ),
    )
)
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
    """As `by_interest`, with bookkeeping only if there is nothing else."""
    return by_interest([name for name in names if not is_bookkeeping(name)] or names)


def is_bookkeeping(name: str) -> bool:
    return name.startswith(_BOOKKEEPING)


def by_interest(names: Iterable[str]) -> list[str]:
    """The loss, validation's losses and scores, other losses and scores, grad norms, schedules, and then the rest.

    A large family, such as an accuracy for each of 40 classes, takes turns with the others. So however few are
    taken from the front, they show some of everything.
    """
    ordered = sorted(names, key=lambda name: (own_losses_first(name), _rank(name)))
    ordered = _taking_turns(ordered, 3, lambda words: [word for word in words if not word.isdigit()])
    ordered = _taking_turns(ordered, 4, lambda words: words[:-1] or words)
    ordered = _taking_turns(ordered, 5, lambda words: words[-1:])
    return _taking_turns(ordered, 8, lambda words: words[:1])


def in_brief(names: Iterable[str]) -> str:
    """Many names for a message, with a pattern for each group: `lr, profiler/* (5)`."""
    groups = defaultdict(list)
    for name in sorted(names, key=natural_order):
        group, slash, _ = name.partition("/")
        glob = re.sub(r"[0-9]+", "*", group)
        if slash:
            glob += "/*"
        groups[glob].append(name)
    patterns = []
    for glob, own in groups.items():
        if len(own) > 1:
            patterns.append(f"{glob} ({len(own)})")
        else:
            patterns.append(own[0])
    return listed(patterns, most=12)


def _rank(name: str) -> tuple[bool, int, int, list[str | int]]:
    words = spaced(name)
    rank = next((index for index, pattern in enumerate(_RANKS) if pattern.match(words)), len(_RANKS))
    # Of a kind, `val/acc` comes before `val/acc_airplane`.
    return name.startswith(_BOOKKEEPING) or is_volatile(name), rank, words.count(" "), natural_order(name)


def _taking_turns(names: list[str], share: int, family_of: Callable[[list[str]], list[str]]) -> list[str]:
    """The first `share` of each family, then the next `share` of each, and so on."""
    seen: Counter[tuple[str, ...]] = Counter()
    turns = {}
    for name in names:
        family = tuple(family_of(re.findall(r"[^\W\d_]+|\d+", name)))
        turns[name] = seen[family] // share
        seen[family] += 1
    return sorted(names, key=turns.__getitem__)
