"""What the experiments that generate images share: their data and their score."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sacred.run import Run
from torch.utils.data import Subset

from milepost.core.checkpoint.scattered import sharded_init
from milepost.core.data.images import Images, spread
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.stored import NONE_NAMED, missing_options
from milepost.core.networks.own import TARGET_KEY
from milepost.core.notices import logger
from milepost.core.run.launch import Launch
from milepost.core.training.config import Config
from milepost.core.training.method import Method
from milepost.experiments.launch.config_layers import Layer
from milepost.experiments.launch.experiment import Experiment
from milepost.experiments.launch.generative.image_data import (
    fitted_dataset,
    has_moved,
    stored_fingerprint,
    with_data,
    with_fitting_side,
)
from milepost.experiments.launch.generative.implied import (
    WEIGHT_NORM,
    with_best_metric,
    with_warm_start_scale,
    with_weight_norm,
)
from milepost.experiments.launch.generative.own_network import names_same_network, without_unused_presets
from milepost.experiments.launch.generative.result import final_score
from milepost.experiments.launch.generative.without_data import blanks_for, fitted_to_no_data
from milepost.experiments.launch.planning import Plan
from milepost.experiments.launch.request import Request
from milepost.observers.features import feature_model
from milepost.observers.outlets.mirrors import ChosenMirrors
from milepost.observers.quality import fd_name
from milepost.observers.samples import configured_features, configured_lead

_VALIDATION_IMAGES = 256
_SHAPE_KEYS = (
    *("type", "img_resolution", "img_channels", "num_classes"),
    *("model_channels", "channel_mult", "num_blocks", "attn_resolutions"),
    *("dit.patch_size", "dit.width", "dit.depth", "dit.heads"),
)


class ImageExperiment(Experiment):
    """Trains on `dataloader_train.path`, and scores samples at each validation."""

    _method: type[GenerativeMethod]

    def __init__(self, name: str, method: type[GenerativeMethod], callbacks: Mapping[str, Any] | None = None) -> None:
        if not (isinstance(method, type) and issubclass(method, GenerativeMethod)):
            raise UsageError(
                f"{type(self).__name__} takes a subclass of milepost.GenerativeMethod, not {method!r:.100}"
            )
        super().__init__(
            name, method, {**(callbacks or {}), "sample_quality": {"_target_": "milepost.SampleQualityCallback"}}
        )
        self.add_config({"trainer": {"best_metric": fd_name(None), "callbacks": {WEIGHT_NORM: None}}})

    def train_generator(self) -> float | None:
        """Train on `dataloader_train.path`, and return the last step's Fréchet distance if it was validated."""
        assert self._current is not None
        plan = self._current[0]
        config = plan.config
        dataset = blanks_for(config) or fitted_dataset(config, stored_fingerprint(plan))
        validated: Sequence[int] = range(min(len(dataset), _VALIDATION_IMAGES))
        if isinstance(dataset, Images):
            shape = "×".join(map(str, dataset.image_shape))
            logger.info(
                f"the data is {len(dataset):,} images in {dataset.num_classes or 'no'} classes, read as {shape}"
            )
            for doubt in dataset.doubts():
                logger.warning(doubt)
            validated = spread(len(dataset), _VALIDATION_IMAGES)  # Files are sorted by class.
        lead = configured_lead(config.model_dump())
        trainer = self.train(dataset, Subset(dataset, validated))
        if trainer.config.trainer.validation_iter is None:  # Also under `limit_val_batches=0`.
            return None  # A restored score would be that of other weights.
        return final_score(trainer, self._current[1], Subset(dataset, validated), lead)

    def _plan(self, root: Path, names: Sequence[str], updates: Mapping[str, Any], mirrors: ChosenMirrors) -> Plan:
        self._method._check_class()
        plan = self._with_network(with_warm_start_scale(super()._plan(root, names, updates, mirrors)))
        plan.require_unchanged(*(f"model.net.{key}" for key in _SHAPE_KEYS))
        return fitted_to_no_data(with_weight_norm(with_best_metric(plan)))

    def _with_network(self, plan: Plan) -> Plan:
        """The plan with the `model.net` that is really trained."""
        return plan

    def _complete(self, values: dict[str, Any], request: Request, layers: Sequence[Layer]) -> dict[str, Any]:
        filled = with_data(without_unused_presets(values, layers), request)
        if request.stored is not None:
            return filled
        return with_fitting_side(filled, values, self._method)

    def _sampling_options(self, plan: Plan) -> list[str]:
        meta = {"classes": self._method._class_records(plan.config.model), "config": plan.config.model_dump()}
        return missing_options(meta, NONE_NAMED)

    def _build_model(self, config: Config) -> Method:
        if not config.trainer.fsdp:
            return super()._build_model(config)
        with sharded_init():
            return super()._build_model(config)

    def _launch(self, plan: Plan, run: Run) -> Launch:
        launch = super()._launch(plan, run)
        free_keys = list(launch.free_keys)
        if has_moved(plan):
            free_keys.append("dataloader_train.path")
        if plan.request.stored is not None and names_same_network(plan.request.stored, plan.config.model_dump()):
            free_keys.append(TARGET_KEY)
        return dataclasses.replace(launch, free_keys=tuple(free_keys))

    def _prepare(self, plan: Plan, *, record: bool) -> dict[str, dict[str, str]]:
        """What does not fit is refused before there is a run, and before a teacher is trained."""
        features = configured_features(plan.config.model_dump())
        if features is not None:
            feature_model(features)
        if plan.request.stored is None and plan.config.dataloader_train.path is not None:
            fitted_dataset(plan.config)
        return {}
