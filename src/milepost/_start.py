"""`milepost.start`: the way in for a loop of one's own."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from milepost.core.errors import UsageError
from milepost.core.ranks import group
from milepost.core.run.active_run import ActiveRun
from milepost.core.run.determinism import make_deterministic
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import claim
from milepost.core.store.files import StrPath
from milepost.core.store.folder import resolve_root
from milepost.core.store.plain_data.plain import config_to_plain
from milepost.core.store.records import Retention
from milepost.core.store.references import parse_reference
from milepost.core.training.config import Count, PositiveFloat, PositiveInt, Section
from milepost.core.training.config_checks import validated
from milepost.observers.outlets.mirrors import choose_mirrors


class _Saving(Section):
    save_every: PositiveInt | None
    save_minutes: PositiveFloat | None
    keep_last: PositiveInt | None
    keep_every: PositiveInt | None
    keep_best: Count
    keep_first: bool
    best_metric: str | None
    best_mode: Literal["min", "max"]
    store_once: bool


def start(
    name: str | None = None,
    config: Any = None,
    state: Mapping[str, Any] | None = None,
    *,
    root: StrPath | None = None,
    mongo: str | None = None,
    bucket: str | None = None,
    save_every: int | None = None,
    save_minutes: float | None = None,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: int = 1,
    keep_first: bool = True,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] = "min",
    store_once: bool = False,
    may_change: Iterable[str] = (),
    volatile: Iterable[str] = (),
    fork: StrPath | None = None,
    rewind: int | str | None = None,
    deterministic: bool = False,
    alone: bool = False,
) -> ActiveRun:
    """Start the run `name`, or resume it and restore `state`. Use the result in a `with` block.

    `state` maps names to anything with `state_dict` and `load_state_dict`. A resume with another `config` is
    refused, except for the dotted keys in `may_change`. `fork="a@500"` starts a new run from another's checkpoint,
    and `rewind=500` takes this one back; repeating either call continues the branch that it began.
    A resume is compared with what was recorded, except for the curves that `volatile` names, such as `["rate/*"]`.
    With `store_once`, a tensor that does not change, as of a frozen model, is written once and not at every save.
    With `bucket="s3://…"` the run is mirrored there, and resumed from there if this machine lacks it.
    Under torchrun every rank calls this, and they share one run; with `alone`, the run is this process's own.
    """
    saving = validated(
        _Saving,
        {
            "save_every": save_every,
            "save_minutes": save_minutes,
            "keep_last": keep_last,
            "keep_every": keep_every,
            "keep_best": keep_best,
            "keep_first": keep_first,
            "best_metric": best_metric,
            "best_mode": best_mode,
            "store_once": store_once,
        },
    )
    stored = config_to_plain(config)
    if state is not None and (not isinstance(state, Mapping) or hasattr(state, "state_dict")):
        raise UsageError(f"state must be a dict such as {{'model': model}}, not a {type(state).__name__}")
    script = Path(sys.argv[0])
    launch = Launch(
        name=name,
        root=resolve_root(root),
        config=stored,
        given_config=config,
        has_own_loop=True,
        volatile=_texts("volatile", volatile),
        experiment=script.stem if script.suffix == ".py" else "run",
        free_keys=_texts("may_change", may_change),
        fork=None if fork is None else os.fspath(fork),
        rewind=None if rewind is None else parse_reference(f"{name or 'RUN'}@{rewind}").selector,
        save_every=saving.save_every,
        save_minutes=saving.save_minutes,
        retention=Retention(**saving.model_dump(exclude={"save_every", "save_minutes", "store_once"})),
        store_once=saving.store_once,
    )
    if deterministic:
        make_deterministic()
    with group.alone() if alone else nullcontext():
        claimed = claim(launch, choose_mirrors(mongo, bucket))
        try:
            attempt = claimed.begin({} if state is None else state)
        except BaseException as error:
            claimed.close(error)
            raise
    assert claimed.folder is not None
    return ActiveRun(attempt, claimed.folder.path)


def _texts(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    texts = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{argument} takes a list of names, not {given!r:.80}")
    return texts
