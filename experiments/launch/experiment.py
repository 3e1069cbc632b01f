"""The Sacred experiment that every script shares."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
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

from milepost.core.errors import UsageError, concerning, listed
from milepost.core.notices import logger
from milepost.core.ranks.group import place
from milepost.core.rng import seed_all
from milepost.core.run.opening.launch import Launch, is_new_rewind
from milepost.core.run.replay_writer import ReplayWriter
from milepost.core.run.run_writer import RunWriter, open_writer
from milepost.core.run.signals import Stopped
from milepost.core.run.writer import Writer
from milepost.core.store.folder import RunFolder, resolve_root
from milepost.core.store.plain_data.plain import differences, flatten, to_plain
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.provenance import describe_repository
from milepost.core.store.records import COMPLETED, Position
from milepost.core.store.references import find_checkpoint
from milepost.core.training.config import Config
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.launching import is_finished, is_outgrown, trainer_launch
from milepost.core.training.method import Method
from milepost.core.training.strategies.parallel import parallelism
from milepost.core.training.trainer import Trainer
from milepost.experiments.launch import messages
from milepost.experiments.launch.command_line import run_command_line
from milepost.experiments.launch.config_layers import stack
from milepost.experiments.launch.planning import Plan, make_plan
from milepost.experiments.launch.rehearsal import doubtful_monitors, rehearse
from milepost.experiments.launch.request import Replay, Request, stored_config
from milepost.experiments.launch.stored_secrets import with_secrets
from milepost.experiments.launch.trust import EXPORTED_ATTEMPTS, check_targets, exported_attempts
from milepost.observers.outlets.bucket.restore import Restorer
from milepost.observers.outlets.mirrors import catch_up, mirrors, mongo_target, restorer_for
from milepost.observers.outlets.sacred.bridge import SacredBridge
from milepost.observers.outlets.sacred.options import check_queue, checked_options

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


class _Replayed(BaseException):
    """Leaves the script's main function once the steps are replayed, since what follows them is not."""


def _config_target(filename: Any) -> str:
    """The file that `save_config` is to write."""
    path = Path(str(filename))
    if path.suffix not in HANDLER_BY_EXT:
        raise UsageError(f"config_filename={str(path)!r:.200} must end in .yaml, .yml or .json")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise UsageError(f"config_filename={str(path)!r:.200} must name a file in a folder that can be written")
    return str(path)


class Experiment(sacred.Experiment):
    """A Sacred experiment that trains `method`. Its main function calls `train`.

    `callbacks` are added to the default ones; None removes one.
    """

    path: str  # Sacred's word for the experiment's name.
    base_dir: str
    _samples = False

    def __init__(self, name: str, method: type[Method], callbacks: Mapping[str, Any] | None = None) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_locals.get("self") is self:
            frame = frame.f_back
        script = frame.f_globals
        base_dir = os.path.dirname(os.path.abspath(script.get("__file__", "notebook")))
        # Sacred's own look at git fails without a git binary or a commit, and stores a remote's token.
        super().__init__(name, base_dir=base_dir, save_git_info=False, additional_cli_options=[_bucket_option])
        self.doc = script.get("__doc__") or ""
        self.mainfile, self.sources, self.dependencies = gather_sources_and_dependencies(script, False, base_dir)
        self.add_config({"trainer": {"callbacks": {**DEFAULT_CALLBACKS, **(callbacks or {}), **_PROGRESS}}})
        self._method = method
        self._restorer: Restorer | None = None
        self._current: tuple[Plan, Writer] | None = None

    def train(self, dataset: Any, validation: Any = None) -> Trainer:
        """Build the method from the config and train it. Returns the trainer, with the method as its `model`."""
        if self._current is None:
            raise UsageError("train() belongs in the experiment's main function")
        plan, writer = self._current
        if doubtful_monitors(plan):
            rehearse(plan, self._method, dataset, validation)
        trainer = Trainer(plan.config, root=plan.request.root)
        trainer.callbacks._tolerant = plan.request.replay is None  # A replay is only for its observers.
        seed_all(plan.config.seed)
        try:
            trainer._run(self._build_model(plan.config), dataset, validation, writer)
        except Stopped as stop:
            raise SacredInterrupt from stop  # Anything else, Sacred reports to its observers as FAILED.
        if isinstance(writer, ReplayWriter):
            raise _Replayed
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
        options = checked_options(self, options)
        bucket = options.pop("--bucket", None)
        updates = dict(config_updates or {})
        filename = updates.pop("config_filename", None) if command_name == "save_config" else None
        self._restorer = None if options.get("--unobserved") else restorer_for(bucket)
        try:
            plan = self._plan(resolve_root(), named_configs, updates)
        finally:
            self._restorer = None
        if place()[0]:  # The first rank speaks for all.
            options["--loglevel"] = options.get("--loglevel") or "ERROR"
        mongo = options.pop("--mongo_db", None)  # Ours to handle: Sacred would attach its MongoObserver.
        meta = {"named_configs": list(named_configs), "config_updates": config_updates or {}, **(meta_info or {})}
        run = self._sacred_run(plan, command_name, info, meta, options)
        check_queue(run)
        if filename is not None:  # Sacred's command takes its argument from the config, but it is no key of a run.
            run.main_function.config = {**run.main_function.config, "config_filename": _config_target(filename)}
        if run.meta_info["command"] != self.default_command or run.queue_only:
            run()
        else:
            self._execute(plan, run, mongo)
        return run

    def get_experiment_info(self) -> dict[str, Any]:
        return {**super().get_experiment_info(), "repositories": describe_repository(Path(self.base_dir))}

    def _plan(self, root: Path, names: Sequence[str], updates: Mapping[str, Any]) -> Plan:
        plan = make_plan(self, self._method.Config, root, names, updates, self._complete, self._restorer)
        plan.require_unchanged("trainer.warm_start")
        parallelism(plan.config.trainer, place()[1])
        if plan.request.stored is None and plan.config.trainer.warm_start is not None:
            with concerning("trainer.warm_start"):  # A typo must not wait for a teacher's training.
                find_checkpoint(root, plan.config.trainer.warm_start)
        return plan

    def _complete(self, values: dict[str, Any], request: Request) -> dict[str, Any]:
        """The config's values, with what follows from them, before they are checked."""
        return values

    def _prepare(self, plan: Plan, mongo: str | None, *, record: bool) -> dict[str, dict[str, str]]:
        """Get what a new run starts from, and describe it for the run's record."""
        return {}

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
        scopes, self.configurations = self.configurations, [ConfigDict(plan.config.model_dump())]
        try:
            run = self._create_run(command, info=info, meta_info=meta, options=options)
        finally:
            self.configurations = scopes
        # Observers store these two, so they must hold no secret. Captured functions have the config itself.
        run.config, run.meta_info = to_plain(plan.config, "the config"), to_plain(run.meta_info, "the command line")
        run.config_modifications = ConfigSummary(modified=set(flatten(stack(plan.layers))))
        return run

    def _execute(self, plan: Plan, run: Run, mongo: str | None, *, closing_words: bool = True) -> None:
        request = plan.request
        watchers = CallbackDict(plan.config)._watchers
        if run.unobserved:
            if request.stored is not None:
                raise UsageError("-u records nothing, so it cannot resume, fork or replay a run")
            self._prepare(plan, None, record=False)
            with Writer(plan.config.name or self.path) as writer:
                return self._call_main(plan, writer, run)
        if request.replay is not None:
            return self._replay(plan, run, request.replay, mongo)
        outlets = mirrors(mongo, plan.restorer)
        launch = self._launch(plan, run, watchers, mongo)
        if plan.restorer is not None:  # A requeued job learns its name only now.
            plan.restorer.run(launch.root, launch.name)
        launch = dataclasses.replace(launch, inputs=self._prepare(plan, mongo, record=True))
        run.config["name"] = launch.name
        with open_writer(launch, outlets) as recorder:
            folder = recorder.folder
            if (
                launch.rewind
                and isinstance(recorder, RunWriter)
                and not is_new_rewind(folder.attempts(), launch.rewind)
            ):
                logger.info(messages.repeated_rewind(launch))
            if finished := recorder.ranks.once(lambda: folder.exists() and is_finished(folder, launch)):
                run.status, run.result = COMPLETED, folder.attempts()[-1].result
            elif recorder.ranks.once(lambda: folder.exists() and is_outgrown(folder, launch)):
                logger.info(
                    messages.outgrown(launch)
                )  # An attempt would store the old length, and so end the extension.
            else:
                self._call_main(plan, recorder, run)
        if not isinstance(recorder, RunWriter):
            return None
        if finished:
            catch_up(folder, mongo, plan.restorer)
        elif recorder.attempt is None:
            return None  # This main function does not train.
        if closing_words:
            print(messages.closing_words(folder, mirrored=mongo_target(mongo) is not None, samples=self._samples))

    def _launch(self, plan: Plan, run: Run, watchers: list[str], mongo: str | None) -> Launch:
        request = plan.request
        launch = trainer_launch(plan.config, request.root, self.path, watchers)
        # The fork is to be all that was asked for, so it gets the changes that a resume allows as well.
        asked = [change for change in differences(request.stored or {}, launch.config) if change.key != "name"]
        bucket = None if plan.restorer is None else str(plan.restorer.bucket)
        meta = dict(run.meta_info)
        if exported := exported_attempts(request.source):
            meta[EXPORTED_ATTEMPTS] = exported
        return dataclasses.replace(
            launch,
            experiment=run.experiment_info["name"],
            fork=request.fork,
            rewind=request.rewind,
            reach=partial(self._reach, plan),
            meta=meta,
            resume_command=messages.resume_command(request.root, launch.name, mongo and redact(mongo), bucket),
            fork_command=lambda reference, refused: messages.fork_command(
                request.root, reference, asked if request.stored else refused
            ),
        )

    def _call_main(self, plan: Plan, writer: Writer, run: Run) -> None:
        outer = self._current
        self._current = plan, writer
        try:
            if isinstance(writer, ReplayWriter):
                seed_all(plan.config.seed)
                run._execute_pre_run_hooks()
                run.main_function()
            elif isinstance(writer, RunWriter):
                SacredBridge(run, writer).call()
            else:
                run.observers, run.capture_mode = [], run.capture_mode or "no"
                run()
        except _Replayed:
            pass
        except SacredInterrupt as interrupt:
            raise (interrupt.__cause__ if isinstance(interrupt.__cause__, Stopped) else KeyboardInterrupt) from None
        finally:
            self._current = outer

    def _replay(self, plan: Plan, run: Run, replay: Replay, mongo: str | None) -> None:
        with ReplayWriter(*replay) as writer:
            self._call_main(plan, writer, run)
        if not writer.ranks.first:
            return
        catch_up(replay.folder, mongo, plan.restorer)
        names = list(writer.attached)
        which = f": {listed(names, 6)}" if names else ""
        print(f"The replay matches the record in all {writer.checked} points. It attached {len(names)} metrics{which}")

    def _reach(self, asked: Plan, folder: RunFolder, position: Position, checkpoint: Path) -> None:
        """Re-execute a run up to a step that has no checkpoint, and write one."""
        stored = with_secrets(stored_config(folder, position), asked.config.model_dump())
        check_targets(stored, folder, [asked.config.model_dump(), *(layer.values for layer in asked.layers)])
        plan = Plan(Request(folder.path.parent, stored, folder), type(asked.config).model_validate(stored))
        # Sacred points the captured functions at whichever run it made last.
        outer, bound = self.current_run, [(one, one.run, one.config) for one in self.captured_functions]
        with ReplayWriter(folder, position.step, position, checkpoint) as writer:
            self._call_main(plan, writer, self._sacred_run(plan))
        self.current_run = outer
        for function, run, config in bound:
            function.run, function.config = run, config
