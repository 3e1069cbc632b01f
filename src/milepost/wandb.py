"""`import milepost.wandb as wandb`: a script that was written for W&B records Milepost runs."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TextIO

from milepost.adapters.wandb.config import Config as Config
from milepost.adapters.wandb.config import ConfigError, settings_in
from milepost.adapters.wandb.files import Artifact as Artifact
from milepost.adapters.wandb.opening import Request, find_earlier, generate_id
from milepost.adapters.wandb.run import AlertLevel as AlertLevel
from milepost.adapters.wandb.run import Run, in_notebook, restore_from
from milepost.adapters.wandb.unsupported import Module, omissions, say_unsupported, stand_in
from milepost.adapters.wandb.values import Histogram as Histogram
from milepost.adapters.wandb.values import Html as Html
from milepost.adapters.wandb.values import Image as Image
from milepost.adapters.wandb.values import Table as Table
from milepost.core.errors import MilepostError as Error
from milepost.core.errors import UsageError
from milepost.core.store.plain_data.redaction import remember_secrets

_ATTRIBUTES = ("config", "summary")
_runs: list[Run] = []  # Those that may be open.
_current: Run | None = None


class CommError(Error):
    """Scripts catch it. With no server, nothing raises it."""


def _submodule(name: str, **members: Any) -> Module:
    """`from milepost.wandb.NAME import …` finds it too."""
    module = Module(__name__=f"{__name__}.{name}", __spec__=None, **members)
    sys.modules[module.__name__] = module  # type: ignore[assignment]
    return module


errors = _submodule("errors", Error=Error, UsageError=UsageError, CommError=CommError, AuthenticationError=CommError)
util = _submodule("util", generate_id=generate_id)
data_types = _submodule("data_types", Image=Image, Histogram=Histogram, Html=Html, Table=Table)
wandb_run = _submodule("wandb_run", Run=Run)
sdk = _submodule(
    "sdk",
    wandb_run=_submodule("sdk.wandb_run", Run=Run),
    lib=_submodule(
        "sdk.lib",
        runid=_submodule("sdk.lib.runid", generate_id=generate_id),
        config_util=Module(ConfigError=ConfigError),
    ),
)


class Settings(SimpleNamespace):
    """Of these, `init` reads the ones that stand for its own arguments."""


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: Any = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Any = None,
    config: Any = None,
    config_exclude_keys: list[str] | None = None,
    config_include_keys: list[str] | None = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    resume_from: str | None = None,
    *,
    sync_tensorboard: bool | None = None,
    tensorboard: bool | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    **others: Any,
) -> Run:
    """Start a run, or resume the one that has this `id`. Only the calling process has it.

    Args:
        entity: It is only recorded.
        project: The run's project.
        dir: Moves `run.dir`. The run itself goes to the root.
        id: Resumes the run of this id and project, or starts it.
        name: The run's name. If that is taken, its folder is `NAME-ID`.
        notes: The run's notes.
        tags: The run's tags.
        config: The settings. They are stored without secrets.
        config_exclude_keys: Keys of `config` to leave out.
        config_include_keys: The only keys of `config` to keep.
        allow_val_change: Let the config's values change.
        group: The run's group.
        job_type: It is only recorded.
        mode: "disabled" stores nothing. "offline" changes nothing.
        force: It has no effect, since there is no login.
        reinit: What happens to a run that is open: True finishes it, and "create_new" leaves it open.
        resume: "must" raises if no run has the `id`, and "never" if one has. Without an `id`, True or "auto" resumes
            the newest unfinished run that was started this way with this project and name.
        resume_from: `"ID?_step=200"` goes on after that step.
        sync_tensorboard: Also log all that a `SummaryWriter` is given, against the curve `global_step`.
        tensorboard: The same as `sync_tensorboard`.
        settings: Of these, it reads the ones that stand for its own arguments.
        **others: Any other argument gets a notice that it is not supported.
    """
    global _current
    after = None
    if resume_from is not None:
        id, _, step = resume_from.partition("?_step=")
        if not step.isdecimal():
            raise UsageError(f"resume_from takes 'ID?_step=N', not {resume_from!r:.80}")
        after = int(step)
        resume = "must"
    if settings is None:
        settings = {}
    elif not isinstance(settings, Mapping):
        settings = vars(settings)
    remember_secrets({"api_key": settings.get("api_key")})
    request = Request.gather(locals(), settings)
    for key, value in others.items():
        if value and key not in ("save_code", "anonymous"):  # The code is always stored.
            say_unsupported(f"wandb.init({key}=…)")

    previous = _make_room(request)
    if previous is not None:
        return previous
    if isinstance(config, _BeforeInit):
        config = {}
    wanted = {key: value for key, value in settings_in(config).items() if key not in (config_exclude_keys or ())}
    if config_include_keys:
        wanted = {key: value for key, value in wanted.items() if key in config_include_keys}
    started = Run(request, find_earlier(request), wanted, after, bool(allow_val_change))
    _runs.append(started)
    if sync_tensorboard or tensorboard or settings.get("sync_tensorboard"):
        started.sync_tensorboard()
    if request.reinit != "create_new":
        _current = started
        for attribute in ("run", *_ATTRIBUTES):  # Scripts assign to these, which would hide the new run's.
            globals().pop(attribute, None)
    return started


def _make_room(request: Request) -> Run | None:
    """Deal with the runs that are open. Returns one if `init` is to give that again."""
    _runs[:] = [one for one in _runs if one.is_ours]
    if not _runs or request.reinit == "create_new":
        return None
    finishes = request.reinit in (True, "finish_previous") or (request.reinit in (None, "default") and in_notebook())
    if finishes or _runs[-1].disabled or request.mode == "disabled":
        for one in reversed(_runs):
            if finishes or one.disabled:
                one.finish()
        return None
    if request.resume == "must":
        raise UsageError(f"cannot resume a run while {_runs[-1].name!r} is open. Call its finish() first")
    omissions.warn(
        "init again", "wandb.init gives the open run again. For a new one, call finish() or pass reinit=True"
    )
    return _runs[-1]


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run. An `exit_code` other than 0 marks it as failed. `quiet` has no effect."""
    if _current is not None:
        _current.finish(exit_code)


join = finish


def login(key: str | None = None, *unused: Any, **options: Any) -> bool:
    """No login is needed. The `key` is only noted as a secret, to be hidden in the stored code and output.

    Other arguments (`unused` and `options`) have no effect.
    """
    remember_secrets({"api_key": key})
    omissions.warn("login", "wandb.login does nothing, since runs are stored on this machine")
    return True


def restore(name: str, run_path: str | None = None, replace: bool = False, root: Any = None) -> TextIO | None:
    """Open a saved file, as the run's `restore` does with `name`, `run_path`, `replace` and `root`."""
    if _current is not None and not _current.is_finished:
        return _current.restore(name, run_path, replace, root)
    return restore_from(run_path, name, root or ".", replace)


class _BeforeInit:
    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def _refuse(self, *unused: Any) -> Any:
        raise UsageError(f"call wandb.init() before wandb.{self._name}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __getitem__ = __setitem__ = __setattr__ = _refuse


def _of_current(name: str) -> Any:
    if _current is None or _current.is_finished:
        return None
    if name == "run":
        return _current
    return getattr(_current, name)


def _forwarded(name: str) -> Any:
    """A method of whichever run is current at the call."""

    def call(*arguments: Any, **options: Any) -> Any:
        method = _of_current(name)
        if method is None:
            raise UsageError(f"call wandb.init() before wandb.{name}()")
        return method(*arguments, **options)

    return call


log = _forwarded("log")
define_metric = _forwarded("define_metric")
alert = _forwarded("alert")
save = _forwarded("save")
log_artifact = _forwarded("log_artifact")
log_model = _forwarded("log_model")
watch = _forwarded("watch")
unwatch = _forwarded("unwatch")


def __getattr__(name: str) -> Any:
    if name == "run":
        return _of_current(name)
    if name in _ATTRIBUTES:
        found = _of_current(name)
        return _BeforeInit(name) if found is None else found
    if name == "__version__":
        return "0.32.0"  # The W&B whose rules these are. Scripts test it for features.
    return stand_in("wandb", name)
