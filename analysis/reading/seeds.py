"""Which config keys set runs apart, and which runs are one experiment under several seeds. Pure functions.

A key is a seed, a label (it says what the run is called, or where it ran or put its output), or else a setting.
When in doubt it is a setting: runs that are wrongly kept apart can be seen to be, and runs wrongly averaged cannot.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from milepost.core.store.names import spaced
from milepost.core.store.plain_data.plain import flatten

Configs = Mapping[str, Mapping[str, Any]]  # By the name of the run. They may be nested or flat.

# The patterns are for a whole dotted key, as `spaced` gives it.
_SEED = re.compile(
    r"(?<!num )(?<!\bn )seeds?( (value|id|idx|index|num|number|offset|everything|data|model|init|train|env|torch))?$"
    r"|\brandom state$|\bp?rng( key)?$"
)
_TRACKERS = r"wandb|tensorboard|tb|mlflow|comet|neptune|clearml|trackio|hydra|slurm"
_RUN = rf"run|exp|experiment|job|trial|sweep|project|log|logger|logging|hub|hub model|{_TRACKERS}"
_CALLED = r"name|id|uuid|idx|index|number|tags?|notes?|comment|desc|description|group|project|entity"
_LABEL = re.compile(
    r"^(name|id|uuid|tags?|notes?|comment|description|group|project|experiment|run|trial|timestamp|host ?name)$"
    rf"|\b({_RUN}) ?({_CALLED})$|\b(local rank|gpu ids?|master (port|addr))$"
)
_WRITTEN = rf"out|outputs?|save|logs|results?|work|working|cache|te?mp|artifacts?|default root|{_RUN}"
_OUTPUT = re.compile(
    rf"\b({_WRITTEN}) ?(dir|directory|folder|path|root|file|filename|prefix|name|to|url|uri)$"
    r"|\b(ckpts?|checkpoints?) ?(dir|directory|folder|root)$|\bdirpath$"  # But a `ckpt_path` is what a run starts from.
)
_INPUT = re.compile(r"\b(data|dataset|pretrained|teacher|init|load|from|source|base model|or path|config)\b")
_PATH = re.compile(r"[/\\]|\.[A-Za-z]\w{0,10}$")
_NUMBERS = re.compile(r"([0-9]{1,30})")


class Differences(NamedTuple):
    """The dotted keys that differ among some runs, sorted. Labels are in neither list."""

    settings: list[str]
    seeds: list[str]


def differences_among(configs: Configs) -> Differences:
    settings, seeds = _differing(configs)
    return Differences(sorted(settings), sorted(seeds))


def seed_groups(configs: Configs) -> list[list[str]]:
    """The names of the runs that have the same settings, in the order given. A run may be alone in its group."""
    settings, _ = _differing(configs)
    groups = defaultdict(list)
    for name in configs:
        groups[tuple(column.get(name) for column in settings.values())].append(name)
    return list(groups.values())


def _differing(configs: Configs) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each setting that differs, with a text to compare for each run that has it; and the seeds that differ."""
    columns: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, config in configs.items():
        for key, value in flatten(config).items():
            columns[key][name] = value
    kinds = {key: _kind(key) for key in columns}
    own_names = {name: {name} for name in configs}
    own_seeds: dict[str, set[str]] = {name: set() for name in configs}
    for key, column in columns.items():
        if kinds[key] == "setting":
            continue
        for name, value in column.items():
            if kinds[key] == "seed":
                own_seeds[name].add(str(value).lstrip("0"))
            elif key.lower().endswith(("name", "id")) and isinstance(value, str) and value:
                own_names[name].add(value)

    settings = {}
    seeds = []
    for key, column in columns.items():
        if kinds[key] == "label" or not _differs(column, len(configs)):
            continue
        if kinds[key] == "seed" and not any(isinstance(value, bool) for value in column.values()):
            seeds.append(key)
            continue
        paths = {name: value for name, value in column.items() if isinstance(value, str) and _PATH.search(value)}
        if not _INPUT.search(spaced(key)):  # The run `mnist` may well read `data/mnist`.
            paths = _without_names(paths, own_names)
        texts = {name: _comparable(value) for name, value in (column | _without_seeds(paths, own_seeds)).items()}
        if _differs(texts, len(configs)):
            settings[key] = texts
    return settings, seeds


@lru_cache(maxsize=4096)
def _kind(key: str) -> str:
    words = spaced(key)
    if _SEED.search(words):
        return "seed"
    if (_LABEL.search(words) or _OUTPUT.search(words)) and not _INPUT.search(words):
        return "label"
    return "setting"


def _differs(column: Mapping[str, Any], runs: int) -> bool:
    first = next(iter(column.values()))
    return len(column) < runs or any(value != first for value in column.values())


def _comparable(value: Any) -> str:
    """1 equals 1.0, NaN equals NaN, and one GPU is as good as another."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        return repr(re.sub(r"^cuda:[0-9]+$", "cuda", value))
    if isinstance(value, list):
        return f"[{','.join(map(_comparable, value))}]"
    return json.dumps(value, sort_keys=True, default=str)


def _without_names(paths: Mapping[str, str], own_names: Mapping[str, set[str]]) -> dict[str, str]:
    """A path that several runs have is made from the name of none."""
    uses = Counter(paths.values())
    masked = dict(paths)
    for run, path in paths.items():
        if uses[path] > 1:
            continue
        for name in sorted(own_names[run], key=len, reverse=True):
            if name in masked[run]:
                masked[run] = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "\0", masked[run])
    return masked


def _without_seeds(paths: Mapping[str, str], own_seeds: Mapping[str, set[str]]) -> dict[str, str]:
    """A number is the seed only if it is so in every path of that shape. In `v1/seed1`, the first need not be."""
    shapes: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for run, path in paths.items():
        parts = _NUMBERS.split(path)
        shapes[tuple(parts[::2])][run] = parts
    for shape, alike in shapes.items():
        for place in range(1, 2 * len(shape) - 1, 2):
            if all(parts[place].lstrip("0") in own_seeds[run] for run, parts in alike.items()):
                for parts in alike.values():
                    parts[place] = "\1"
    return {run: "".join(parts) for alike in shapes.values() for run, parts in alike.items()}
