"""What the experiments that generate images share: their data, their score and their teacher."""

import dataclasses
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from sacred.run import Run
from torch.utils.data import Subset

from milepost.core.data.images import Images, spread
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod, StudentMethod
from milepost.core.notices import logger
from milepost.core.ranks.group import alone, current_ranks
from milepost.core.run.opening.launch import Launch
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import differences, flatten, to_plain
from milepost.core.training.config import Config
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method
from milepost.experiments.launch.config_layers import merge, parse_arguments, stack
from milepost.experiments.launch.experiment import Experiment
from milepost.experiments.launch.generative import teachers
from milepost.experiments.launch.generative.image_data import (
    fingerprint_at,
    fitted_dataset,
    has_moved,
    stored_fingerprint,
    with_data,
)
from milepost.experiments.launch.generative.implied import WEIGHT_NORM, with_best_metric, with_weight_norm
from milepost.experiments.launch.generative.without_data import blanks_for, fitted_to_no_data, lacks_data
from milepost.experiments.launch.planning import Plan
from milepost.experiments.launch.rehearsal import rehearse
from milepost.experiments.launch.request import Request
from milepost.observers.features import feature_model
from milepost.observers.quality import fd_name
from milepost.observers.samples import configured_features

_VALIDATION_IMAGES = 256
_TEACHER_KEYS = ("model.teacher", "model.teacher_null_class", "teacher_config")
_SHAPE_KEYS = (
    *("type", "img_resolution", "img_channels", "num_classes"),
    *("model_channels", "channel_mult", "num_blocks", "attn_resolutions"),
)


class GenerativeExperiment(Experiment):
    """Scores samples at each validation. A student gets the teacher that `model.teacher` names, or a trained one."""

    _samples = True

    def __init__(self, name: str, method: type[GenerativeMethod], callbacks: Mapping[str, Any] | None = None) -> None:
        super().__init__(
            name, method, {**(callbacks or {}), "sample_quality": {"_target_": "milepost.SampleQualityCallback"}}
        )
        self.add_config({"trainer": {"best_metric": fd_name(None), "callbacks": {WEIGHT_NORM: None}}})
        self._is_student = issubclass(method, StudentMethod)
        self._teacher: teachers.Teacher | None = None
        if self._is_student:
            self.add_config(teacher_config="cfg")  # The words after `with` that edm.py trains the teacher by.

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
        trainer = self.train(dataset, Subset(dataset, validated))
        if config.trainer.validation_iter is None:
            return None  # A restored score would be that of other weights.
        score = trainer.callback_metrics.get(fd_name(configured_features(trainer.config.model_dump())))
        return None if score is None else float(score)

    def _plan(self, root: Path, names: Sequence[str], updates: Mapping[str, Any]) -> Plan:
        plan = self._with_teachers_network(super()._plan(root, names, updates), root)
        plan.require_unchanged(*_TEACHER_KEYS, *(f"model.net.{key}" for key in _SHAPE_KEYS))
        return fitted_to_no_data(with_weight_norm(with_best_metric(plan)))

    def _complete(self, values: dict[str, Any], request: Request) -> dict[str, Any]:
        return with_data(values, request)

    def _launch(self, plan: Plan, run: Run, watchers: list[str], mongo: str | None) -> Launch:
        launch = super()._launch(plan, run, watchers, mongo)
        moved = ("dataloader_train.path",) if has_moved(plan) else ()
        return dataclasses.replace(launch, free_keys=(*launch.free_keys, *moved))

    def _with_teachers_network(self, plan: Plan, root: Path) -> Plan:
        model, stored = plan.config.model_dump()["model"], plan.request.stored
        null_class = model.get("teacher_null_class")
        if model.get("teacher") is None:
            if null_class is not None:
                raise UsageError(
                    "model.teacher_null_class is for a diffusers teacher, but model.teacher is not set",
                    keys=["model.teacher_null_class"],
                )
            return plan
        net = stored["model"]["net"] if stored else teachers.teacher_network(root, model["teacher"], null_class)
        if net is None:
            return plan
        net = {**net, "dropout": model["net"]["dropout"]}
        asked = flatten(stack([layer for layer in plan.layers if not layer.is_preset]))
        theirs, ours = (to_plain({"model": {"net": one}}, "the config") for one in (net, model["net"]))
        for change in differences(theirs, ours):
            if change.key in asked:
                logger.warning(f"the student is like its teacher and has {change.key}={change.old}, not {change.new}")
        return plan.with_values({"model": {"net": net}})

    def _prepare(self, plan: Plan, mongo: str | None, *, record: bool) -> dict[str, dict[str, str]]:
        if (features := configured_features(plan.config.model_dump())) is not None:
            feature_model(features)  # A mistyped name must not wait for a teacher's training.
        self._teacher = None
        source, model = plan.request.source, plan.config.model_dump()["model"]
        if plan.request.stored is None and plan.config.dataloader_train.path is not None:
            fitted_dataset(plan.config)  # Data that does not fit is refused before there is a run.
        # A checkpoint holds all that the student needs of its teacher. A fork never starts without one, and its
        # `teacher_config`, which can name code, may be a stranger's.
        if not self._is_student or (source is not None and (source.all_checkpoints() or source.manifest().parent)):
            return {}
        if model["teacher"] is not None:
            self._teacher = teachers.load_teacher(teachers.find_teacher(plan.request.root, model["teacher"]))
        else:
            current_ranks()  # Joined first, or the others' patience would run out while one of them trains it.
            with alone():
                self._teacher = _own_teacher(plan, self._method, mongo, record=record)
        if self._teacher.data and plan.config.dataloader_train.path is None and not lacks_data(plan.config):
            raise UsageError(
                f"the teacher was trained on {self._teacher.data}, and the student would get the digits. "
                "Set dataloader_train.path."
            )
        logger.info(f"the teacher is {self._teacher.record['source']}")
        if self._teacher.always_labelled and model.get("guidance_scale", 1) != 1:
            logger.warning("the teacher was trained without model.label_dropout, so its guidance is unreliable")
        return {"teacher": self._teacher.record}

    def _build_model(self, config: Config) -> Method:
        model = super()._build_model(config)
        teacher, self._teacher = self._teacher, None
        if teacher is not None and isinstance(model, StudentMethod):
            model.load_teacher(teacher.weights)
        return model


def _teacher_words(words: Any) -> list[str]:
    if isinstance(words, list | tuple | None):
        return [str(word) for word in words or ()]
    with suppress(ValueError):
        if isinstance(words, str):
            return shlex.split(words)
    raise UsageError(
        f"teacher_config={words!r:.200} must be the words after `with`, such as 'cfg seed=1'", keys=["teacher_config"]
    )


def _own_teacher(
    student: Plan, method: Callable[[Any], Method], mongo: str | None, *, record: bool
) -> teachers.Teacher:
    """The EDM run for this student's data and network, which is trained now unless the root has it."""
    from milepost.experiments.edm import ex  # That script imports this module.

    values = student.config.model_dump()
    updates, names = parse_arguments(_teacher_words(values["teacher_config"]))
    net = {key: value for key, value in values["model"]["net"].items() if key != "dropout"}
    updates = merge(
        {"trainer": {key: values["trainer"][key] for key in ("device", "deterministic")}},
        merge(updates, {"model": {"net": net}, "dataloader_train": {"path": values["dataloader_train"]["path"]}}),
    )
    root = student.request.root
    try:
        config = ex._plan(root, names, updates).config
    except UsageError as error:
        raise UsageError(
            f"teacher_config={values['teacher_config']!r:.200}: {error}", keys=["teacher_config"]
        ) from None
    watchers = CallbackDict(config)._watchers
    by_content = {"dataloader_train": {"path": fingerprint_at(config.dataloader_train.path)}}
    name = teachers.teacher_name(merge(to_plain(config, "the config"), by_content), watchers)
    steps = config.trainer.max_iter
    if student.restorer is not None:
        student.restorer.run(root, name)
    in_root = record or teachers.finished_checkpoint(RunFolder(root / name), steps) is not None
    with nullcontext(str(root)) if in_root else tempfile.TemporaryDirectory() as place:

        def train() -> None:
            dataset = fitted_dataset(student.config)
            rehearse(student, method, dataset, Subset(dataset, [0]))  # A typo must not wait for this training.
            logger.info(f"no teacher was given, so run {name!r} trains one first. Later launches reuse it.")
            plan = ex._plan(Path(place), names, {**updates, "name": name})
            plan = dataclasses.replace(plan, restorer=student.restorer)
            ex._execute(plan, ex._sacred_run(plan), mongo if record else "", closing_words=False)

        return teachers.load_teacher(teachers.trained_teacher(RunFolder(Path(place) / name), steps, train))
