"""The options that `start` and `attach` have in common, and the launch that they ask for."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

from milepost.core.errors import UsageError
from milepost.core.ranks import group
from milepost.core.run.attempt import Attempt
from milepost.core.run.determinism import make_deterministic
from milepost.core.run.guard import Guard
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import Outlet
from milepost.core.run.opening.claim import Claim, claim
from milepost.core.store.labels import wanted_labels
from milepost.core.store.plain_data.plain import config_to_plain
from milepost.core.store.records import Retention
from milepost.core.store.references import parse_reference
from milepost.core.store.root import resolve_root
from milepost.core.training.config import Count, PositiveFloat, PositiveInt, Section
from milepost.core.training.config_checks import validated
from milepost.observers.gauges import Gauges
from milepost.observers.outlets.mirrors import choose_mirrors


class Options(Section):
    """`start` says what they mean. Those of any type are checked where they are used."""

    root: Any = None
    mongo: Any = None
    bucket: Any = None
    tags: Any = None
    notes: Any = None
    group: Any = None
    project: Any = None
    save_every: PositiveInt | None = None
    save_minutes: PositiveFloat | None = None
    keep_last: PositiveInt | None = None
    keep_every: PositiveInt | None = None
    keep_best: Count = 1
    keep_first: bool = True
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"
    store_once: bool = False
    may_change: tuple[str, ...] = ()
    volatile: tuple[str, ...] = ()
    guard: Any = None
    fork: Any = None
    rewind: Any = None
    deterministic: bool = False
    alone: bool = False
    system: bool = False
    tensorboard: Any = False
    wandb: Any = False

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        lists = {key: _texts(key, given[key]) for key in ("may_change", "volatile") if key in given}
        options = validated(cls, {**given, **lists})
        if not isinstance(options.guard, Guard | None):
            raise UsageError(f'guard takes a milepost.Guard, such as Guard("loss"), not {options.guard!r:.80}')
        options.forwarding()  # `attach` opens the run much later, and must refuse now.
        return options

    def launch(self, name: str | None, config: Any) -> Launch:
        script = Path(sys.argv[0])
        kept = {"keep_last", "keep_every", "keep_best", "keep_first", "best_metric", "best_mode"}
        experiment = script.stem if script.suffix == ".py" else "run"
        fork = None if self.fork is None else os.fspath(self.fork)
        rewind = None
        if self.rewind is not None:
            rewind = parse_reference(f"{name or 'RUN'}@{self.rewind}").selector
        gauges = Gauges if self.system else None
        return Launch(
            name=name,
            root=resolve_root(self.root),
            config=config_to_plain(config),
            given_config=config,
            labels=wanted_labels(self.tags, self.notes, self.group, self.project),
            has_own_loop=True,
            volatile=self.volatile,
            guard=self.guard,
            experiment=experiment,
            free_keys=self.may_change,
            fork=fork,
            rewind=rewind,
            save_every=self.save_every,
            save_minutes=self.save_minutes,
            retention=Retention(**self.model_dump(include=kept)),
            store_once=self.store_once,
            open_gauges=gauges,
        )

    def forwarding(self) -> list[Outlet]:
        outlets: list[Outlet] = []
        wants_wandb = self.wandb not in (None, False)  # An empty dict asks for it too.
        if self.tensorboard or wants_wandb:  # Only those who forward pay for the import.
            from milepost.observers.outlets.forwarding.outlet import to_tensorboard, to_wandb

            if self.tensorboard:
                outlets.append(to_tensorboard(self.tensorboard, "`tensorboard=`"))
            if wants_wandb:
                outlets.append(to_wandb(self.wandb, "`wandb=`"))
        return outlets

    def ranks(self) -> AbstractContextManager[None]:
        """The run must be opened within this block."""
        return group.alone() if self.alone else nullcontext()

    def claim(self, launch: Launch) -> Claim:
        if self.deterministic:
            make_deterministic()
        return claim(launch, choose_mirrors(self.mongo, self.bucket, self.forwarding()))

    def open_attempt(self, objects: Mapping[str, Any], launch: Launch) -> Attempt:
        """For a caller whose state is built already."""
        with self.ranks():
            claimed = self.claim(launch)
            try:
                return claimed.begin(objects)
            except BaseException as error:
                claimed.close(error)
                raise


def checked_state(state: Any) -> Mapping[str, Any]:
    if state is None:
        return {}
    if not isinstance(state, Mapping) or hasattr(state, "state_dict"):
        raise UsageError(f"state must be a dict such as {{'model': model}}, not a {type(state).__name__}")
    return state


def _texts(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    texts = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{argument} takes a list of names, not {given!r:.80}")
    return texts
