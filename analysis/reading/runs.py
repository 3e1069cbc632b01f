"""Finding runs by name, in a folder, in MongoDB or in a bucket."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from milepost.analysis.reading.bands import Band, band
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.selection import Condition, Selection, Words, parse_conditions, words
from milepost.analysis.reading.stock.file_storage import StockFolderRun
from milepost.analysis.reading.summary import CONFIG_PREFIX, FIELDS, summarize, warn_unreadable
from milepost.analysis.reading.tables import curves_of, differing_keys, rows_of, tidy_frame
from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store.files import StrPath
from milepost.core.store.folder import RunFolder, is_stock_folder
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.root import resolve_root, run_names

if TYPE_CHECKING:
    import pandas as pd


class Runs(Mapping[str, Run]):
    """Runs by name. Each access looks again, so runs that start later are seen."""

    location: str  # Without credentials.

    @abstractmethod
    def _current(self) -> dict[str, Run]: ...

    @abstractmethod
    def __getitem__(self, key: str | int) -> Run: ...

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    # Mapping's own views would list the runs again for every name.
    def items(self) -> ItemsView[str, Run]:
        """Each name with its run."""
        return self._current().items()

    def values(self) -> ValuesView[Run]:
        return self._current().values()

    def __repr__(self) -> str:
        return f"Runs({self.location!r})"

    def select(
        self,
        name: Words = None,
        *,
        tag: Words = None,
        status: Words = None,
        config: Mapping[str, Any] | None = None,
        where: Words = None,
    ) -> "Runs":
        """The runs that meet all that is given. The result has the same methods, and looks again at each access.

        Args:
            name: A name or a glob, or several. A run must match one.
            tag: A tag, or several. A run must have them all.
            status: A status, or several. A run must have one.
            config: The values that a run's config must have, as `{"dotted.key": value}`.
            where: Conditions as `milepost ls --where` takes them, such as `["lr>1e-4", "val/loss:min<0.3"]`.
        """
        equal = [Condition(CONFIG_PREFIX + key, "=", value) for key, value in flatten(config or {}).items()]
        conditions = (*equal, *parse_conditions(words(where)))
        selection = Selection(words(name), words(tag), tuple(map(str.upper, words(status))), conditions)
        runs = self._current()
        selection.check_names(runs, self.location)
        selection.check_keys(summarize(*item) for item in runs.items())
        return _SelectedRuns(self, selection)

    def table(self, columns: Words = None, *, sort: Words = None) -> "pd.DataFrame":
        """A pandas frame with a row per run, under its name.

        Args:
            columns: Facts such as `status`, config keys, and metrics with `:last`, `:min` or `:max`. By default they
                are what `milepost ls` shows, and the config keys that differ.
            sort: The column to sort by, or several. `"-step"` descends. Runs without a value come last.
        """
        import pandas as pd

        summaries = [summarize(*item) for item in self.items()]
        for summary in summaries:
            if summary.error:
                warn_unreadable(summary.name, summary.error)
        shown = list(dict.fromkeys(["name", *(words(columns) or [*FIELDS, *differing_keys(summaries)])]))
        table = pd.DataFrame(rows_of(summaries, shown, words(sort)), columns=shown).set_index("name")
        if "created" in table:
            table["created"] = pd.to_datetime(table["created"].astype(float), unit="s", utc=True, errors="coerce")
        return table

    def frame(
        self,
        metrics: Words = None,
        x: str = "step",
        *,
        smooth: float = 0,
        max_points: int | None = None,
        tails: bool = False,
    ) -> "pd.DataFrame":
        """A pandas frame with a row per point, and the columns `run`, `metric`, `step`, `value` and `time`.

        Args:
            metrics: Names, groups (`loss`) or globs (`*_beta`). The default is every metric.
            x: An axis as in `Run.curve`. It adds the column `images`, `seconds` or that of the curve.
            smooth: A weight as in `Curve.smooth`.
            max_points: Thin each curve to so many points, as `Curve.thin` does.
            tails: Add the abandoned tails, and the column `tail`: 0 on the branch, else the number of the attempt.
        """
        curves = curves_of(self._current(), words(metrics), x=x, smooth=smooth, max_points=max_points, tails=tails)
        return tidy_frame(curves, x, tails=tails)

    def band(self, metric: str, x: str = "step", *, smooth: float = 0) -> Band:
        """The mean and spread of `metric` over the runs that have it, along the axis `x`.

        Each run is smoothed first, with the weight `smooth`.
        """
        curves = [curve for _, curve in curves_of(self._current(), [metric], x=x, smooth=smooth)]
        names = sorted({curve.name for curve in curves})
        if len(names) > 1:
            raise UsageError(f"a band is of one metric, but {metric!r} matches {', '.join(names)}")
        return band(curves)

    def _unknown(self, key: object) -> NoReturn:
        raise NotFoundError(f"there is no run {key!r} in {self.location}.{suggest(str(key), self)}")


class _SelectedRuns(Runs):
    def __init__(self, runs: Runs, selection: Selection) -> None:
        self._runs = runs
        self._selection = selection
        self.location = f"a selection from {runs.location}"

    def _current(self) -> dict[str, Run]:
        return {name: run for name, run in self._runs.items() if self._takes(name, run)}

    def __getitem__(self, key: str | int) -> Run:
        run = self._runs[key]
        if not (self._takes(str(key), run) or self._takes(run.name, run)):
            self._unknown(key)
        return run

    def _takes(self, name: str, run: Run) -> bool:
        if not self._selection.takes_name(name):
            return False
        if not self._selection.reads_records:
            return True
        summary = summarize(name, run)
        taken = self._selection.takes(summary)
        if summary.error and not taken:
            warn_unreadable(name, summary.error)
        return taken


class FolderRuns(Runs):
    """The runs under a root, or the one run whose folder this is. The folder need not exist yet."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, not a folder of runs")
        self.path = Path(os.path.abspath(path))
        self.location = str(path)

    def __iter__(self) -> Iterator[str]:
        if RunFolder(self.path).exists():
            return iter([self.path.name])
        return iter(run_names(self.path))

    def _current(self) -> dict[str, Run]:
        folder = RunFolder(self.path)
        if folder.exists():
            return {folder.name: run_in(self.path)}
        return {name: run_in(self.path / name) for name in run_names(self.path)}

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        """Mapping's own would search all names for a suggestion that nobody reads."""
        return self._folder_of(key) is not None

    def __getitem__(self, key: str | int) -> Run:
        path = self._folder_of(key)
        if path is None:
            self._unknown(key)
        return run_in(path)

    def _folder_of(self, key: object) -> Path | None:
        folder = RunFolder(self.path)
        if not folder.exists():
            folder = RunFolder(self.path / str(key))
        if folder.name == str(key) and folder.exists():  # Comparing the names also turns away keys that are paths.
            return folder.path
        return None


class MirroredRuns(Runs):
    """The runs in a database. Any can be named `name#id` or by its id, and those that share a name must be."""

    def __init__(self, url: str) -> None:
        from milepost.analysis.reading.mongo import MongoRuns
        from milepost.observers.outlets.mongo.address import parse_address

        address = parse_address(url)
        self._database = MongoRuns(address)
        self.location = str(address)

    def _current(self) -> dict[str, Run]:
        sources = self._database.sources()
        uses = Counter(source.name for source in sources)
        runs = {}
        for source in sources:
            label = source.name if uses[source.name] == 1 else f"{source.name}#{source.id}"
            runs[label] = Run(source)
        return runs

    def __getitem__(self, key: str | int) -> Run:
        sources = self._database.candidates(str(key)) or self._database.sources()
        found = [source for source in sources if source.name == key]
        found = found or [source for source in sources if str(key) in (f"{source.name}#{source.id}", str(source.id))]
        if len(found) > 1:
            choices = ", ".join(repr(f"{source.name}#{source.id}") for source in found)
            raise NotFoundError(f"{len(found)} runs in {self.location} are named {key!r}. Choose one of {choices}")
        if not found:
            self._unknown(key)
        return Run(found[0])


class RunsInBucket(Runs):
    """The runs under a prefix of a bucket."""

    def __init__(self, url: str) -> None:
        from milepost.analysis.reading.bucket import BucketRuns
        from milepost.observers.outlets.bucket.client import Bucket

        bucket = Bucket(url)
        self._bucket = BucketRuns(bucket)
        self.location = str(bucket)

    def _current(self) -> dict[str, Run]:
        return {source.name: Run(source) for source in self._bucket.sources()}

    def __getitem__(self, key: str | int) -> Run:
        source = self._bucket.source(str(key))
        if source is None:
            self._unknown(key)
        return Run(source)


class ExportedRun(Run, Runs):  # type: ignore[misc]  # `frame` is the single run's.
    """The one run in an exported file. It can be looked up by name, like any other, or be read directly."""

    def __init__(self, path: Path) -> None:
        super().__init__(PackedRun(path))
        self.location = str(path)

    def _current(self) -> dict[str, Run]:
        return {self.name: Run(self._source)}

    def __getitem__(self, key: str | int) -> Run:
        if str(key) != self.name:
            self._unknown(key)
        return Run(self._source)


def run_in(path: Path) -> Run:
    """The run in this folder, whether Milepost or Sacred's `FileStorageObserver` wrote it."""
    if is_stock_folder(path):
        return Run(StockFolderRun(path))
    return Run(RunFolder(path))


def runs_at(root: StrPath | None = None) -> Runs:
    """As `open`, but a folder that does not exist simply has no runs."""
    text = root or os.environ.get("MILEPOST_ROOT")
    if isinstance(text, str) and ":" in text and not os.path.exists(text):
        from milepost.observers.outlets.mongo.address import is_mongo_url

        if is_mongo_url(text):
            return MirroredRuns(text)
        if text.lower().startswith("s3:"):
            return RunsInBucket(text)
        if "://" in text:
            raise UsageError(f"cannot read runs from {redact(text)}: give a folder, or a mongodb:// or s3:// URL")
    path = resolve_root(root)
    if path.suffix.lower() == ".h5" and path.is_file():
        return ExportedRun(path)
    return FolderRuns(path)


def open(root: StrPath | None = None) -> Runs:
    """Open stored runs for reading, also while they train. The result maps names to runs.

    Args:
        root: A folder of runs, one run's folder, an exported `.h5`, `mongodb://HOST/DB` or `s3://BUCKET/PREFIX`. The
            default is `MILEPOST_ROOT`, or else `./runs`.
    """
    runs = runs_at(root)
    if isinstance(runs, FolderRuns) and not runs.path.exists():
        raise NotFoundError(f"there is no folder {runs.location}. Give the root of the runs, or set MILEPOST_ROOT")
    return runs
