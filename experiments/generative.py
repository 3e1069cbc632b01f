"""The experiment of a generative method. If that is a student, it finds or trains its teacher."""

import shlex
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from milepost.core.checkpoint.scattered import scatter
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.student import StudentMethod
from milepost.core.networks.own import network_class
from milepost.core.notices import logger
from milepost.core.ranks.group import alone, current_ranks
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import scratch_folder
from milepost.core.store.plain_data.plain import differences, flatten, to_plain
from milepost.core.training.config import Config
from milepost.core.training.epochs import epochs_of, with_last_step
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method
from milepost.core.training.targets import TARGET
from milepost.experiments.launch.config_layers import merge, parse_arguments, user_values
from milepost.experiments.launch.generative import teachers
from milepost.experiments.launch.generative.image_data import fingerprint_at, fitted_dataset
from milepost.experiments.launch.generative.image_experiment import ImageExperiment
from milepost.experiments.launch.generative.own_network import as_named, code_digest
from milepost.experiments.launch.generative.without_data import lacks_data
from milepost.experiments.launch.planning import Plan
from milepost.experiments.launch.rehearsal import rehearse
from milepost.observers.outlets.mirrors import NO_MIRRORS

_TEACHER_KEYS = ("model.teacher", "model.teacher_null_class", "teacher_config")
_UNRELIABLE_GUIDANCE = "the teacher was trained without model.label_dropout, so its guidance is unreliable"


class GenerativeExperiment(ImageExperiment):
    """An `Experiment` for a generative method, with the same `name`, `method` and `callbacks`.

    It scores samples at each validation. A student gets the teacher that `model.teacher` names, or a trained one.
    """

    def __init__(self, name: str, method: type[GenerativeMethod], callbacks: Mapping[str, Any] | None = None) -> None:
        super().__init__(name, method, callbacks)
        self._is_student = issubclass(method, StudentMethod)
        self._teacher: teachers.Teacher | None = None  # From `_prepare` until the model has it.
        if self._is_student:
            self.add_config(teacher_config="cfg")  # The words after `with` that edm.py trains the teacher by.

    def _with_network(self, plan: Plan) -> Plan:
        """A student is like its teacher."""
        if not self._is_student:
            return plan
        plan = _with_teacher_as_stored(plan)
        plan.require_unchanged(*_TEACHER_KEYS)
        model = plan.config.model_dump()["model"]
        null_class = model.get("teacher_null_class")
        if model.get("teacher") is None:
            if null_class is not None:
                raise UsageError(
                    "model.teacher_null_class is for a diffusers teacher, but model.teacher is not set",
                    keys=["model.teacher_null_class"],
                )
            return plan
        if plan.request.stored is None:
            net = teachers.teacher_network(plan.request.root, model["teacher"], null_class)
        else:
            net = plan.request.stored["model"]["net"]
        if net is None:
            return plan
        if plan.request.stored is None:
            net = as_named(net, model["net"], model["teacher"], partial(teachers.network_record, plan.request.root))
        elif TARGET in net:
            return plan  # It has the stored values already, and a fork may say that the class has moved.
        if "dropout" in model["net"]:
            net = {**net, "dropout": model["net"]["dropout"]}
        asked = flatten(user_values(plan.layers))
        theirs = to_plain({"model": {"net": net}}, "the config")
        ours = to_plain({"model": {"net": model["net"]}}, "the config")
        for change in differences(theirs, ours):
            # A named config of MeanFlow or sCM is tuned for its scale, and does worse with another.
            is_tuned_for = change.key == "model.net.noise_level_scale" and change.new != 1
            if change.key in asked or is_tuned_for:
                logger.warning(f"the student is like its teacher and has {change.key}={change.old}, not {change.new}")
        return plan.with_values({"model": {"net": net}})

    def _prepare(self, plan: Plan, *, record: bool) -> dict[str, dict[str, str]]:
        super()._prepare(plan, record=record)
        self._teacher = None
        source = plan.request.source
        model = plan.config.model_dump()["model"]
        if not self._is_student:
            return {}
        is_guided = model.get("guidance_scale", 1) != 1
        # A checkpoint holds all that the student needs of its teacher. A fork never starts without one, and its
        # `teacher_config`, which can name code, may be a stranger's.
        if source is not None and (source.all_checkpoints() or source.manifest().parent):
            if is_guided and teachers.was_always_labelled(
                plan.request.root, source.manifest().inputs.get("teacher", {})
            ):
                logger.warning(_UNRELIABLE_GUIDANCE)
            return {}
        rehearsed: type[Method] | None = self._method
        keep = None
        if plan.config.trainer.fsdp and current_ranks().size > 1:
            rehearsed = None  # A sharded student may not fit into one process.
            keep = _keep_share
        with ExitStack() as scratch:
            if model["teacher"] is not None:
                place = teachers.find_teacher(plan.request.root, model["teacher"])
            else:
                with alone():
                    place = _own_teacher(plan, rehearsed, scratch, record=record)
                current_ranks().highest(0)  # One may still be uploading it, for longer than torch would wait.
            self._teacher = teachers.load_teacher(place, keep)
        if self._teacher.data and plan.config.dataloader_train.path is None and not lacks_data(plan.config):
            raise UsageError(
                f"the teacher was trained on {self._teacher.data}, and the student would get the digits. "
                "Set dataloader_train.path."
            )
        logger.info(f"the teacher is {self._teacher.record['source']}")
        if self._teacher.always_labelled and is_guided:
            logger.warning(_UNRELIABLE_GUIDANCE)
        return {"teacher": self._teacher.record}

    def _build_model(self, config: Config) -> Method:
        model = super()._build_model(config)
        teacher = self._teacher
        self._teacher = None
        if teacher is not None and isinstance(model, StudentMethod):
            model.load_teacher(teacher.weights)
        return model


def _with_teacher_as_stored(plan: Plan) -> Plan:
    """Another name for the same teacher is no change."""
    request = plan.request
    given = getattr(plan.config.model, "teacher", None)
    if given is None or request.stored is None or request.source is None or not request.source.all_checkpoints():
        return plan
    stored = request.stored["model"].get("teacher")
    record = request.source.manifest().inputs.get("teacher", {})
    if given == stored or not teachers.is_same_teacher(request.root, given, record):
        return plan
    return plan.with_values({"model": {"teacher": stored}})


def _keep_share(key: str, tensor: Tensor) -> Tensor:
    return scatter(tensor, current_ranks())


def _teacher_words(words: Any) -> list[str]:
    if isinstance(words, list | tuple | None):
        return [str(word) for word in words or ()]
    with suppress(ValueError):
        if isinstance(words, str):
            return shlex.split(words)
    raise UsageError(
        f"teacher_config={words!r:.200} must be the words after `with`, such as 'cfg seed=1'", keys=["teacher_config"]
    )


def _own_teacher(student: Plan, method: type[Method] | None, scratch: ExitStack, *, record: bool) -> Path:
    """The checkpoint of the EDM run for this student's data and network, which is trained now unless the root has it.

    `method` is rehearsed first. A run that is not recorded lasts until `scratch` closes.
    """
    from milepost.experiments.edm import ex  # Building it takes time, which most launches need not spend.

    values = student.config.model_dump()
    updates, names = parse_arguments(_teacher_words(values["teacher_config"]))
    net = {key: value for key, value in values["model"]["net"].items() if key != "dropout"}
    updates = merge(
        {"trainer": {key: values["trainer"][key] for key in ("device", "deterministic")}},
        merge(updates, {"model": {"net": net}, "dataloader_train": {"path": values["dataloader_train"]["path"]}}),
    )
    root = student.request.root
    try:
        config = ex._plan(root, names, updates, NO_MIRRORS).config
    except UsageError as error:
        raise UsageError(
            f"teacher_config={values['teacher_config']!r:.200}: {error}", keys=["teacher_config"]
        ) from None
    watchers = CallbackDict(config).watchers
    by_content: dict[str, Any] = {"dataloader_train": {"path": fingerprint_at(config.dataloader_train.path)}}
    if TARGET in net:
        by_content["model"] = {"net": {TARGET: code_digest(network_class(net[TARGET]))}}
    name = teachers.teacher_name({**flatten(to_plain(config, "the config")), **flatten(by_content)}, watchers)
    if config.trainer.max_epochs is not None:
        config = with_last_step(config, epochs_of(config, len(fitted_dataset(config))))
    steps = config.trainer.last_step
    aside = scratch_folder()
    if aside is not None and teachers.finished_checkpoint(RunFolder(root / name), steps) is None:
        root = aside / "teachers"
    if student.mirrors.restorer is not None:
        student.mirrors.restorer.run(root, name)
    if not record and teachers.finished_checkpoint(RunFolder(root / name), steps) is None:
        root = Path(scratch.enter_context(tempfile.TemporaryDirectory()))

    def train() -> None:
        if method is not None:
            dataset = fitted_dataset(student.config)
            rehearse(student, method, dataset, Subset(dataset, [0]))  # A typo must not wait for this training.
        logger.info(f"no teacher was given, so run {name!r} trains one first. Later launches reuse it.")
        plan = ex._plan(root, names, {**updates, "name": name}, student.mirrors)
        # If it is stopped, the student's own command is the one that resumes it.
        ex._execute(plan, ex._sacred_run(plan), resume_command=None, is_teacher=True)

    return teachers.trained_teacher(RunFolder(root / name), steps, train)
