"""Scoring checkpoints as their run's validation does, and attaching the scores to the run."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.analysis.scoring.sampling import generator_with, sampled_meta
from milepost.core.checkpoint.decode import checkpoint_keys, load_checkpoint
from milepost.core.checkpoint.weights import module_paths
from milepost.core.data.sources import load_dataset
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.stored import NONE_NAMED, OwnClasses
from milepost.core.run.batches.batches import Batches
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import JournalId
from milepost.core.store.references import home_of
from milepost.core.store.side_journals import attach_new
from milepost.observers.inception import is_inception
from milepost.observers.quality import QualityScorer, fd_name
from milepost.observers.samples import (
    SampleQualityCallback,
    Sampler,
    Scored,
    configured_scorer,
    leading_name,
    score_samples,
)
from milepost.observers.team import Team


@dataclass(frozen=True)
class Settings:
    """Overrides of the run's validation settings; None keeps the run's own. With FID, `n` counts only its samples."""

    weights: str | None = None
    steps: int | None = None
    n: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Evaluation:
    """`folder` is the run that has the scores now; a file that is none of a run's checkpoints has none."""

    path: Path
    folder: RunFolder | None
    step: int
    weights: str
    scores: dict[str, float]


class Evaluator:
    """Keeps each data set's scorer, since making one may cost more than a score."""

    def __init__(self, features: str | None = None, classes: OwnClasses = NONE_NAMED) -> None:
        self._classes = classes
        self._features = features  # None keeps each run's own.
        self._datasets: dict[tuple[Any, ...], Any] = {}
        self._scorers: dict[tuple[Any, ...], QualityScorer] = {}

    def evaluate(self, path: Path, asked: Settings) -> Evaluation:
        """Score a checkpoint. If it is one of a run's, the scores are attached at its step and branch."""
        meta = sampled_meta(path, self._classes)
        config = meta["config"]
        home = home_of(path)
        if home is not None and "dataloader_train" in config:  # The data may have moved since this checkpoint.
            config = {**config, "dataloader_train": home[0].attempts()[-1].config["dataloader_train"]}
        own = _own_scorer(config)
        modules = module_paths(path)
        usual = next((name for name in (own.ema_name, "net") if name in modules), "ema")
        weights = asked.weights or usual
        method = generator_with(path, weights, self._classes)
        trained = {}
        if "data" in checkpoint_keys(path):
            trained = load_checkpoint(path, only=("data",))
        trained_on = trained.get("fingerprint")
        self._check_data(path, trained, self._dataset(method, config, trained_on))
        default = Settings(usual, own.steps, own.num_samples, own.seed)
        scored = self.score(method, config, asked, trained_on)
        uncounted = dataclasses.replace(asked, n=None)  # An FID's name has its count already.
        suffix = _suffix(asked, default)
        if scored.fid_scores:
            suffix = _suffix(uncounted, default)
        fid_suffix = suffix
        if home is not None and configured_scorer(config) is None:
            # A callback that the config does not describe may have made the run's points, with unknown settings.
            logged = home[0].names_in(JournalId(home[1].attempt))
            if fd_name(None) in logged:
                counted = dataclasses.replace(asked, n=self._counts(config, asked)[0])
                suffix = _suffix(counted, dataclasses.replace(default, n=None))
            if any(name in logged for name in scored.fid_scores):
                seeded = dataclasses.replace(uncounted, seed=asked.seed or own.seed)
                fid_suffix = _suffix(seeded, dataclasses.replace(default, seed=None))
        scores = {name + suffix: value for name, value in scored.scores.items()}
        scores |= {name + fid_suffix: value for name, value in scored.fid_scores.items()}
        if home is None:
            return Evaluation(path, None, meta["step"], weights, scores)
        attach_new(*home, scores)
        return Evaluation(path, home[0], meta["step"], weights, scores)

    def score(
        self, method: GenerativeMethod, config: Mapping[str, Any], asked: Settings, trained_on: str | None = None
    ) -> Scored:
        """The scores of `method.net`, against the data of the run that has this config."""
        own = _own_scorer(config)
        dataset = self._dataset(method, config, trained_on)
        features = self._features_for(config)
        key = id(dataset), own.num_real, features
        if key not in self._scorers:
            self._scorers[key] = QualityScorer(dataset, own.num_real, features, method.device)
        seed = own.seed if asked.seed is None else asked.seed
        sampler = Sampler(method, method.net, seed, asked.steps or own.steps, own.batch_size)
        return score_samples(sampler, self._scorers[key], *self._counts(config, asked), Team())

    def lead(self, config: Mapping[str, Any], asked: Settings) -> str:
        """The name of the score that decides, among those that `score` gives."""
        return leading_name(self._features_for(config), self._counts(config, asked)[1])

    def _features_for(self, config: Mapping[str, Any]) -> str | None:
        if self._features is None:
            return _own_scorer(config).features
        return self._features

    def _counts(self, config: Mapping[str, Any], asked: Settings) -> tuple[int, int]:
        """Of the samples for FD, and of those for FID."""
        own = _own_scorer(config)
        if is_inception(self._features_for(config)):
            return own.num_samples, asked.n or own.fid_samples
        return asked.n or own.num_samples, own.fid_samples

    def _dataset(self, method: GenerativeMethod, config: Mapping[str, Any], trained_on: str | None) -> Any:
        key = config.get("dataloader_train", {}).get("path"), method.image_shape, trained_on
        if key[0] is None and method.config.net.diffusers is not None:
            raise UsageError("this run has no dataloader_train.path, so there are no real images to score against")
        if key not in self._datasets:
            self._datasets[key] = load_dataset(*key)
        return self._datasets[key]

    def _check_data(self, path: Path, trained: Mapping[str, Any], dataset: Any) -> None:
        """`Trainer.run` takes any data set, whatever the config says."""
        named = Batches(dataset, 1).state_dict()
        for key in ("length", "fingerprint"):
            if key in trained and trained[key] != named.get(key):
                raise UsageError(
                    f"cannot score {path}: it was trained on other data than its dataloader_train.path names now. "
                    f"The {key} was {trained[key]}, and is {named.get(key)}"
                )


def _own_scorer(config: Mapping[str, Any]) -> SampleQualityCallback:
    return configured_scorer(config) or SampleQualityCallback()


def _suffix(asked: Settings, default: Settings) -> str:
    """What sets these scores apart from the run's own, as in `_net_steps4`."""
    suffix = ""
    for key, value in vars(asked).items():
        if value in (None, getattr(default, key)):
            continue
        label = "" if key == "weights" else key
        suffix += f"_{label}{value}"
    return suffix
