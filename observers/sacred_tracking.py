"""`milepost.track`: our journal and mirror for a Sacred experiment that knows nothing of Milepost."""

from collections.abc import Mapping, Sequence
from typing import Any

from sacred import Experiment
from sacred.run import Run
from sacred.utils import SacredInterrupt

from milepost.core.ranks.group import alone
from milepost.core.run.launch import Launch
from milepost.core.run.naming import new_name
from milepost.core.run.run_writer import RunWriter
from milepost.core.store.files import StrPath
from milepost.core.store.folder import resolve_root
from milepost.core.store.plain import to_plain
from milepost.observers.outlets import mirrors
from milepost.observers.sacred_bridge import SacredBridge


class _PointsOnly(RunWriter):
    """A run without state or a loop. Its step is the furthest that `log_scalar` has named."""

    interruptions = (*RunWriter.interruptions, SacredInterrupt)

    def log_at(self, name: str, value: Any, at: int | None) -> tuple[float, int]:
        number, at = super().log_at(name, value, at)
        self.step = self._log_step = max(self.step, at)
        return number, at

    def save(self) -> None:
        """There is no state to save."""


def track(experiment: Experiment, mongo: str | None = None, *, root: StrPath | None = None) -> None:
    """Record each run of `experiment` in a run folder, in place of a `MongoObserver`.

    It is mirrored to the database that `-m` names, or else `mongo`, or else `MILEPOST_MONGO_URL`.
    """

    def run(
        command_name: str | None = None,
        config_updates: dict[str, Any] | None = None,
        named_configs: Sequence[str] = (),
        info: dict[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Run:
        options = dict(options or {})
        outlets = mirrors(options.pop("--mongo_db", None) or mongo)
        made = experiment._create_run(command_name, config_updates, named_configs, info, meta_info, options)
        if made.unobserved or made.queue_only:
            made()
            return made
        title = made.experiment_info["name"]
        config, meta = to_plain(made.config, "the config"), to_plain(made.meta_info, "the command line")
        launch = Launch(new_name(title), resolve_root(root), config, title, "sacred", meta=meta, resume_command=None)
        with alone():  # Under torchrun the script sets up torch.distributed itself, and each rank is a Sacred run.
            writer = _PointsOnly(launch, outlets)
        with writer:
            writer.begin({})
            SacredBridge(made, writer).call()
        return made

    experiment.run = run  # type: ignore[method-assign]
