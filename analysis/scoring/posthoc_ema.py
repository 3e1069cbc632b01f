"""An EMA of any length, mixed from a run's EMA snapshots with two models in memory."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.analysis.scoring.ema_profiles import Profile, gamma_of, mixing_weights, profile_error
from milepost.core.checkpoint.decode import checkpoint_keys, load_checkpoint
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.weights import module_paths
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import DamageError, MilepostError, NotFoundError, UsageError
from milepost.core.methods.stored import DIFFUSION_MODULES, built_in_method, is_generative
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.checkpoints.ema_snapshots import snapshot_meta
from milepost.core.store.files import writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.records import Checkpoint

_POOR_FIT = 0.1


class _Stored(NamedTuple):
    """One EMA in one snapshot."""

    snapshot: Checkpoint
    name: str
    profile: Profile


class PosthocEMA:
    """The EMAs that can be had at a step with a snapshot, by default the last. Later snapshots play no part."""

    def __init__(self, folder: RunFolder, step: int | None = None) -> None:
        snapshots = _snapshots_until(folder, step)
        self.run = folder.name
        self.step = snapshots[-1].step
        self.meta = snapshot_meta(snapshots[-1])
        self._snapshot = snapshots[-1].path
        self.source = self._snapshot  # The file to build the method from.
        if is_generative(self.meta) and built_in_method(self.meta) is None:  # Its sampler may need other modules.
            self.source = next((one.path for one in folder.checkpoints() if one.step == self.step), self._snapshot)
        self._stored = _comparable_averages(folder, snapshots)
        self._profiles = [one.profile for one in self._stored]
        self.snapshot_count = len({one.snapshot for one in self._stored})
        self.tracked_gammas = [one.profile.gamma for one in self._stored if one.snapshot.step == self.step]

    def error(self, sigma_rel: float) -> float:
        """How far the best mix of the stored profiles is from the wanted one, relative to that one's norm."""
        wanted = self._wanted(sigma_rel)
        return profile_error(self._profiles, mixing_weights(self._profiles, wanted), wanted)

    def weights(self, sigma_rel: float) -> dict[str, Any]:
        """The net's state dict. As in a tracked EMA, parameters are averaged and buffers are those of the step."""
        shares = mixing_weights(self._profiles, self._wanted(sigma_rel)).tolist()
        *earlier, (last, share) = zip(self._stored, shares, strict=True)
        state = _read(last, self.meta["parameters"])
        shapes = [state[key].shape for key in self.meta["parameters"]]
        sums = {id(state[key]): key for key in self.meta["parameters"]}.values()  # Tied ones are one tensor.
        for key in sums:
            state[key].mul_(share)
        for stored, share in earlier:
            part = _read(stored, self.meta["parameters"])
            if [part[key].shape for key in self.meta["parameters"]] != shapes:
                raise DamageError(f"{stored.snapshot.path} is a snapshot of another network than {last.snapshot.path}")
            for key in sums:
                state[key].add_(part[key], alpha=share)
            del part  # Or it would still be there while the next is read.
        if not all(torch.isfinite(state[key].sum()) for key in sums):
            raise MilepostError(
                f"the EMAs of run {self.run!r} are not finite by step {self.step}. Choose an earlier one with --step"
            )
        return state

    def write(self, sigma_rel: float, path: Path) -> None:
        """A checkpoint with the module `ema`. It names no attempt, since it is no state that the run was in."""
        error = self.error(sigma_rel)
        if error > _POOR_FIT:
            logger.warning(
                f"the snapshots fit sigma_rel={sigma_rel:g} poorly: the profile is off by {error:.0%}. "
                "More snapshots, or a tracked EMA of nearer length, would fit better"
            )
        meta: dict[str, Any] = {
            key: self.meta[key] for key in ("step", "method", "classes", "config") if key in self.meta
        }
        meta["posthoc_ema"] = {"run": self.run, "sigma_rel": sigma_rel, "profile_error": error}
        state = self._rest_of_model()
        state["model"]["ema"] = self.weights(sigma_rel)
        snapshot = Snapshotter().take(state)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, snapshot, meta)

    def _rest_of_model(self) -> dict[str, Any]:
        """What the sampler of a user's method may need besides the EMA. A student's critics are not among that."""
        state: dict[str, Any] = {"model": {}}
        if self.source == self._snapshot:
            return state
        for name, place in module_paths(self.source).items():
            if name not in ("net", "ema", *self.meta["averages"], *DIFFUSION_MODULES):
                state["model"][name] = load_checkpoint(self.source, only=place)
        if "method" in checkpoint_keys(self.source):
            state["method"] = load_checkpoint(self.source, only=("method",))
        return state

    def _wanted(self, sigma_rel: float) -> Profile:
        return Profile(self._profiles[-1].n, gamma_of(sigma_rel))


def _read(stored: _Stored, parameters: Sequence[str]) -> dict[str, Any]:
    state: dict[str, Any] = load_checkpoint(stored.snapshot.path, only=("model", stored.name))
    if not isinstance(state, dict) or not all(isinstance(state.get(key), torch.Tensor) for key in parameters):
        raise DamageError(f"{stored.snapshot.path} is damaged: {stored.name} lacks parameters of the run's network")
    return state


def _snapshots_until(folder: RunFolder, step: int | None) -> list[Checkpoint]:
    snapshots = folder.ema_snapshots()
    if not snapshots:
        every = folder.attempts()[-1].config.get("trainer", {}).get("ema_snapshot_iter")
        if every:
            raise NotFoundError(f"run {folder.name!r} has no EMA snapshots yet: it takes one every {every} steps")
        raise NotFoundError(
            f"run {folder.name!r} has no EMA snapshots. Train with trainer.ema_snapshot_iter set, to about a "
            "twentieth of max_iter, and with a power EMA (trainer.callbacks.ema.type=power), or better two"
        )
    if step is None:
        return snapshots
    steps = [snapshot.step for snapshot in snapshots]
    if step not in steps:
        nearest = ", ".join(map(str, sorted(sorted(steps, key=lambda one: abs(one - step))[:3])))
        raise NotFoundError(f"run {folder.name!r} has no EMA snapshot at step {step}. The nearest: {nearest}")
    return snapshots[: steps.index(step) + 1]


def _comparable_averages(folder: RunFolder, snapshots: Sequence[Checkpoint]) -> list[_Stored]:
    """The largest set of stored EMAs that average the same past and include one of the last snapshot, oldest first."""
    betas: dict[str, Points] = {}
    groups: dict[tuple[int, ...] | None, list[_Stored]] = defaultdict(list)
    for snapshot in snapshots:
        for name, average in snapshot_meta(snapshot)["averages"].items():
            if name not in betas:
                betas[name] = folder.curve(f"ema/{name}_beta")
            applied = lineage.cut(betas[name], 0, snapshot.step)
            if len(applied.steps):  # Before its `start_iter`, an EMA is no average.
                profile = Profile(average["n"], average["gamma"])
                groups[_past(applied, profile)].append(_Stored(snapshot, name, profile))
    current = [group for past, group in groups.items() if past is not None and group[-1].snapshot == snapshots[-1]]
    if not current:
        raise UsageError(
            f"no EMA of run {folder.name!r} is a power EMA of one length at step {snapshots[-1].step}: it has not "
            "started by then, or a fork changed its schedule on the way. Choose another step with --step"
        )
    chosen = max(current, key=len)
    others = sorted({one.name for group in groups.values() if group is not chosen for one in group})
    if others:
        logger.info(
            f"passing over snapshots of {', '.join(others)}, which started at another step, count other steps, "
            "or had their schedule changed by a fork"
        )
    return chosen


def _past(applied: Points, profile: Profile) -> tuple[int, ...] | None:
    """The step and count from which an EMA averages. None unless every logged β since is that of the profile.

    An EMA that begins as a copy of the net at count n is the power EMA of a net that stood still until then. So
    `start_iter`, `resume_iter` and `only_on_net_update` do no harm, as long as the mixed EMAs agree in them.
    """
    counts = np.arange(profile.n - len(applied.steps) + 1, profile.n + 1)
    if counts[0] < 1:
        return None
    copied = int(applied.values[0] == 0)
    expected = (1 - 1 / counts) ** (profile.gamma + 1)
    if not np.allclose(applied.values[copied:], expected[copied:], rtol=1e-9, atol=1e-300):
        return None
    return int(applied.steps[0]), int(counts[0]), copied
