"""The Sacred experiment that every script shares."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sacred
from sacred.commandline_options import cli_option
from sacred.config import ConfigDict
from sacred.config.config_files import HANDLER_BY_EXT
from sacred.config.config_summary import ConfigSummary
from sacred.dependencies import gather_sources_and_dependencies
from sacred.run import Run
from sacred.utils import SacredInterrupt

from milepost.core.errors import UsageError, concerning
from milepost.core.ranks.group import current_ranks, place
from milepost.core.rng import seed_all
from milepost.core.run.launch import Launch, Replay
from milepost.core.run.mirroring import catch_up
from milepost.core.run.opening.claim import Claim, claim
from milepost.core.run.opening.replayed import Replayed
from milepost.core.run.opening.swept import trial_for
from milepost.core.run.signals import Stopped
from milepost.core.store.code.provenance import describe_repository
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import Difference, differences, flatten, to_plain
from milepost.core.store.records import COMPLETED, Position
from milepost.core.store.references import find_checkpoint
from milepost.core.store.root import resolve_root
from milepost.core.training.config import Config
from milepost.core.training.devices import choose_device
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.launching import trainer_launch
from milepost.core.training.method import Method
from milepost.core.training.strategies.parallel import parallelism
from milepost.experiments.launch import messages
from milepost.experiments.launch.command_line import run_command_line
from milepost.experiments.launch.config_layers import Layer, stack
from milepost.experiments.launch.planning import Plan, make_plan
from milepost.experiments.launch.rehearsal import doubtful_monitors, rehearse
from milepost.experiments.launch.relaunch import Relaunch, judge_relaunch
from milepost.experiments.launch.request import Request, stored_config
from milepost.experiments.launch.stored_secrets import with_secrets
from milepost.experiments.launch.trust import EXPORTED_ATTEMPTS, check_targets, exported_attempts
from milepost.observers.outlets.mirrors import NO_MIRRORS, ChosenMirrors, choose_mirrors
from milepost.observers.outlets.sacred.bridge import SacredBridge
from milepost.observers.outlets.sacred.options import check_queue, checked_options
from milepost.observers.outlets.trainer import Trainer

DEFAULT_CALLBACKS = {
    "ema": {"_target_": "milepost.EMACallback"},
    "grad_clip": {"_target_": "milepost.GradClipCallback"},
    "param_count": {"_target_": "milepost.ParamCountCallback"},
    "train_profiler": {"_target_": "milepost.TrainProfilerCallback"},
    "gpu_stats": {"_target_": "milepost.GPUStatsCallback"},
}
_PROGRESS = {"progress": {"_target_": "milepost.ProgressCallback"}}


@cli_option("-B", "--bucket")
def _bucket_option(url: str, run: Run) -> None:
    """Mirror the run to s3://BUCKET/PREFIX, and resume it from there. Default: MILEPOST_BUCKET_URL."""


class _ReplayIsOver(BaseException):
    """Leaves the script's main function once the steps are replayed, since what follows them is not."""


def _config_target(filename: Any) -> str:
    """The file that `save_config` is to write."""
    path = Path(str(filename))
    if path.suffix not in HANDLER_BY_EXT:
        raise UsageError(f"config_filename={str(path)!r:.200} must end in .yaml, .yml or .json")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise UsageError(f"config_filename={str(path)!r:.200} must name a file in a folder that can be written")
    return str(path)


@contextmanager
def _discovering_nothing() -> Iterator[None]:
    """Sacred takes its caller for the script. To trace this file's imports would only delay every launch."""
    before = {key: sacred.SETTINGS[key] for key in ("DISCOVER_SOURCES", "DISCOVER_DEPENDENCIES")}
    sacred.SETTINGS.update(dict.fromkeys(before, "none"))
    try:
        yield
    finally:
        sacred.SETTINGS.update(before)


class Experiment(sacred.Experiment):
    """A Sacred experiment that trains a method. Its main function calls `train`.

    Args:
        name: The experiment's name, as in Sacred.
        method: The subclass of `Method` to train.
        callbacks: Callback configs by name, which are added to the default ones. None removes one.

    Attributes:
        add_config: Sacred's method, which adds defaults from a dict or a file.
        main: Sacred's decorator for the main function.
        automain: The same, and it also runs the command line if the file is the script.
        observers: Sacred's list of further observers.
    """

    path: str  # Sacred's word for the experiment's name.
    base_dir: str

    def __init__(self, name: str, method: type[Method], callbacks: Mapping[str, Any] | None = None) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_locals.get("self") is self:
            frame = frame.f_back
        script = frame.f_globals
        base_dir = os.path.dirname(os.path.abspath(script.get("__file__", "notebook")))
        # Sacred's own look at git fails without a git binary or a commit, and stores a remote's token.
        with _discovering_nothing():
            super().__init__(name, base_dir=base_dir, save_git_info=False, additional_cli_options=[_bucket_option])
        self.doc = script.get("__doc__") or ""
        self.mainfile, self.sources, self.dependencies = gather_sources_and_dependencies(script, False, base_dir)
        self.add_config({"trainer": {"callbacks": {**DEFAULT_CALLBACKS, **(callbacks or {}), **_PROGRESS}}})
        self._method = method
        self._current: tuple[Plan, Claim] | None = None  # While the main function runs.

    def train(self, dataset: Any, validation: Any = None) -> Trainer:
        """Build the method from the config and train it on `dataset`, with `validation` as in `Trainer.run`.

        Returns the trainer, with the method as its `model`.
        """
        if self._current is None:
            raise UsageError("train() belongs in the experiment's main function")
        plan, claimed = self._current
        if doubtful_monitors(plan):
            rehearse(plan, self._method, dataset, validation)
        trainer = Trainer(plan.config, root=plan.request.root)
        seed_all(plan.config.seed)
        try:
            trainer.train_in(claimed, self._build_model(plan.config), dataset, validation)
        except Stopped as stop:
            raise SacredInterrupt from stop  # Anything else, Sacred reports to its observers as FAILED.
        if claimed.launch.replay is not None:
            raise _ReplayIsOver
        return trainer

    def run_commandline(self, argv: Any = None) -> Run | None:
        return run_command_line(self, argv)

    def run(
        self,
        command_name: str | None = None,
        config_updates: Mapping[str, Any] | None = None,
        named_configs: Sequence[str] = (),
        info: dict[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Run:
        """Launch from Python, as Sacred's `run` does.

        `config_updates` and `named_configs` are what follows `with` on a command line, and `options` are its flags.
        `command_name`, `info` and `meta_info` are Sacred's.
        """
        options = checked_options(self, options)
        # These two are ours to handle: Sacred would attach its MongoObserver.
        mongo = options.pop("--mongo_db", None)
        bucket = options.pop("--bucket", None)
        mirrors = NO_MIRRORS if options.get("--unobserved") else choose_mirrors(mongo, bucket)
        updates = dict(config_updates or {})
        filename = None
        if command_name == "save_config":
            filename = updates.pop("config_filename", None)
        trial = trial_for(updates.get("name"))
        if trial is not None:  # A fork's config starts from its parent's, so the plan must know already.
            updates |= {"name": trial.trial, "fork": trial.fork or updates.get("fork")}
        plan = self._plan(resolve_root(), named_configs, updates, mirrors)
        if place()[0]:  # The first rank speaks for all.
            options["--loglevel"] = options.get("--loglevel") or "ERROR"
        meta = {"named_configs": list(named_configs), "config_updates": config_updates or {}, **(meta_info or {})}
        run = self._sacred_run(plan, command_name, info, meta, options)
        check_queue(run)
        if filename is not None:  # Sacred's command takes its argument from the config, but it is no key of a run.
            run.main_function.config = {**run.main_function.config, "config_filename": _config_target(filename)}
        if run.meta_info["command"] != self.default_command or run.queue_only:
            run()
            return run
        if run.unobserved and plan.request.stored is not None:
            raise UsageError("-u records nothing, so it cannot resume, fork or replay a run")
        if plan.request.replay is not None:
            replayed = self._replay(plan, run, plan.request.replay)
            if replayed is not None:
                print(messages.replayed(replayed))
            return run
        completed = self._execute(plan, run, partial(messages.resume_command, plan.request.root, mirrors, mongo))
        if completed is not None:
            sampling = self._sampling_options(plan)
            print(messages.closing_words(completed, mirrored=mirrors.database is not None, sampling=sampling))
        return run

    def get_experiment_info(self) -> dict[str, Any]:
        return {**super().get_experiment_info(), "repositories": describe_repository(Path(self.base_dir))}

    def _plan(self, root: Path, names: Sequence[str], updates: Mapping[str, Any], mirrors: ChosenMirrors) -> Plan:
        plan = make_plan(self, self._method.Config, root, names, updates, self._complete, mirrors)
        plan.require_unchanged("trainer.warm_start")
        parallelism(plan.config.trainer, place()[1])
        if plan.request.stored is None and plan.config.trainer.warm_start is not None:
            with concerning("trainer.warm_start"):  # A typo must not wait for a teacher's training.
                find_checkpoint(root, plan.config.trainer.warm_start)
        return plan

    def _complete(self, values: dict[str, Any], request: Request, layers: Sequence[Layer]) -> dict[str, Any]:
        """The config's values, with what follows from them, before they are checked."""
        return values

    def _prepare(self, plan: Plan, *, record: bool) -> dict[str, dict[str, str]]:
        """Get what a new run starts from, and describe it for the run's record."""
        return {}

    def _sampling_options(self, plan: Plan) -> list[str] | None:
        """The words that `milepost sample` needs for this run, or None if it draws no images."""
        return None

    def _build_model(self, config: Config) -> Method:
        return self._method(config.model)

    def _sacred_run(
        self,
        plan: Plan,
        command: str | None = None,
        info: dict[str, Any] | None = None,
        meta: dict[str, Any] | None = None,
        options: dict[str, Any] | None = None,
    ) -> Run:
        options = options or {}
        scopes = self.configurations
        self.configurations = [ConfigDict(plan.config.model_dump())]
        try:
            run = self._create_run(command, info=info, meta_info=meta, options=options)
        finally:
            self.configurations = scopes
        # Observers store these two, so they must hold no secret. Captured functions have the config itself.
        run.config = to_plain(plan.config, "the config")
        run.meta_info = to_plain(run.meta_info, "the command line")
        run.config_modifications = ConfigSummary(modified=set(flatten(stack(plan.layers))))
        return run

    def _execute(
        self, plan: Plan, run: Run, resume_command: Callable[[str], str] | None, *, is_teacher: bool = False
    ) -> RunFolder | None:
        """Open the run, and call the main function in it. The first rank gets the folder of a run that is complete."""
        launch = self._launch(plan, run)
        current_ranks()  # Only ranks that have met wait without limit, as for one that fetches or trains a teacher.
        inputs = self._prepare(plan, record=launch.recorded)
        launch = dataclasses.replace(launch, inputs=inputs, resume_command=resume_command, is_teacher=is_teacher)
        with claim(launch, plan.mirrors) as claimed:
            folder = claimed.folder
            if folder is None or claimed.launch.replay is not None:  # Nothing is recorded.
                self._call_main(plan, claimed, run)
                return None
            run.config["name"] = claimed.name
            relaunch = claimed.ranks.once(partial(judge_relaunch, claimed, folder))
            if relaunch is Relaunch.FINISHED:
                run.status = COMPLETED
                run.result = folder.attempts()[-1].result
            elif relaunch is Relaunch.HAS_WORK:
                self._call_main(plan, claimed, run)
        if relaunch is Relaunch.FINISHED:
            claimed.ranks.once(partial(catch_up, plan.mirrors, folder))
        elif claimed.attempt is None:  # This line is outgrown, or its main function does not train.
            return None
        if claimed.ranks.first and folder.attempts()[-1].status == COMPLETED:
            return folder
        return None

    def _launch(self, plan: Plan, run: Run) -> Launch:
        request = plan.request
        launch = trainer_launch(plan.config, request.root, self.path, self._method, CallbackDict(plan.config))
        meta = dict(run.meta_info)
        exported = exported_attempts(request.source)
        if exported:
            meta[EXPORTED_ATTEMPTS] = exported

        def fork_command(reference: str, refused: Sequence[Difference]) -> str:
            changes = refused
            if request.stored is not None:  # The fork is to be all that was asked for, not only what was refused.
                changes = [one for one in differences(request.stored, launch.config) if one.key != "name"]
            return messages.fork_command(request.root, reference, changes)

        return dataclasses.replace(
            launch,
            experiment=run.experiment_info["name"],
            meta=meta,
            recorded=not run.unobserved,
            fork=request.fork,
            rewind=request.rewind,
            reach=partial(self._reach, plan),
            fork_command=fork_command,
        )

    def _call_main(self, plan: Plan, claimed: Claim, run: Run) -> None:
        choose_device(plan.config.trainer.device)  # The main function may put its data on "cuda".
        outer = self._current  # A fork may re-execute its parent before its own main function is called.
        self._current = plan, claimed
        try:
            if claimed.launch.replay is not None:  # No run of Sacred's, so its observers hear nothing.
                seed_all(plan.config.seed)
                run._execute_pre_run_hooks()
                run.main_function()
            elif claimed.launch.recorded and claimed.ranks.first:
                SacredBridge(run, claimed).call()
            else:
                run.observers = []
                run.capture_mode = run.capture_mode or "no"
                run()
        except _ReplayIsOver:
            pass
        except SacredInterrupt as interrupt:
            if isinstance(interrupt.__cause__, Stopped):
                raise interrupt.__cause__ from None
            raise KeyboardInterrupt from None
        finally:
            self._current = outer

    def _replay(self, plan: Plan, run: Run, replay: Replay) -> Replayed | None:
        launch = Launch(replay.folder.name, replay.folder.path.parent, {}, self.path, replay=replay)
        with claim(launch, plan.mirrors) as claimed:
            self._call_main(plan, claimed, run)
        if claimed.attempt is None:
            raise UsageError("the script's main function does not call train(), so there is nothing to re-execute")
        return claimed.attempt.result

    def _reach(self, asked: Plan, folder: RunFolder, position: Position, checkpoint: Path) -> None:
        """Re-execute a run up to a step that has no checkpoint, and write one."""
        stored = with_secrets(stored_config(folder, position), asked.config.model_dump())
        check_targets(stored, folder, [asked.config.model_dump(), *(layer.values for layer in asked.layers)])
        plan = Plan(Request(folder.path.parent, stored, folder), type(asked.config).model_validate(stored))
        # Sacred points the captured functions at whichever run it made last.
        outer = self.current_run
        bound = [(function, function.run, function.config) for function in self.captured_functions]
        self._replay(plan, self._sacred_run(plan), Replay(folder, position.step, position, checkpoint))
        self.current_run = outer
        for function, run, config in bound:
            function.run = run
            function.config = config
