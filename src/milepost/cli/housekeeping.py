"""The commands that label, rename and remove runs: `tag`, `note`, `mv` and `rm`."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Root, root_of
from milepost.cli.output import say, warn
from milepost.core.errors import MilepostError, NotFoundError, UsageError, listed, suggest

if TYPE_CHECKING:
    from milepost.analysis.housekeeping import Housekeeper, Target

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or folder, or a glob ('lr-*').")]
Without = Annotated[
    list[str] | None,
    typer.Option("--without", metavar="URL", help="Leave out this mirror, as one that is gone. May be repeated."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="KEY=VALUE", help="Only those of the runs that `ls --where` takes. May be repeated."
    ),
]


class _Outcome:
    """One run's trouble does not keep the others from their turn."""

    def __init__(self) -> None:
        self.exit_code = 0

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except MilepostError as error:
            warn(f"error: {error}")
            self.exit_code = max(self.exit_code, error.exit_code)


def _housekeeper(context: typer.Context, root: str | None, without: list[str] | None) -> "Housekeeper":
    from milepost.analysis.housekeeping import Housekeeper

    return context.with_resource(closing(Housekeeper(root_of(context, root), without or ())))


def tag(
    context: typer.Context,
    run: Run,
    tags: Annotated[list[str], typer.Argument(metavar="TAG", help="The tags to add, or to remove.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take these tags away.")] = False,
    where: Where = None,
    root: Root = None,
    without: Without = None,
) -> None:
    """Add tags to a run, here and in its mirrors, also while it is live."""
    from milepost.core.store.folder import MANIFEST_NAME
    from milepost.core.store.labels import LabelLog, wanted_labels

    added = () if remove else wanted_labels(tags=tags)["tags"]
    for one in added:
        if os.sep in one and os.path.isfile(os.path.join(one, MANIFEST_NAME)):  # A shell has expanded a glob.
            raise UsageError(f"{one} is a run, and no tag. To tag several runs, put their glob in quotes")
    removed = tags if remove else ()  # Unchecked, since Omniboard and configs take any.
    housekeeper = _housekeeper(context, root, without)
    outcome = _Outcome()
    known: set[str] = set()

    def change(log: LabelLog) -> LabelLog:
        known.update(log.labels.tags)
        return log.tagged(added, removed)

    for text in housekeeper.meeting(housekeeper.expand(run), where):
        with outcome.trying():
            target = housekeeper.find(text)
            labels = housekeeper.label(target, change, on_all=True)
            say(f"{target.name}: {', '.join(labels.tags) or '(no tags)'}")
    for missing in (one for one in removed if one not in known and not outcome.exit_code):
        warn(f"warning: there was no tag {missing!r} to remove.{suggest(missing, known)}")
    raise typer.Exit(outcome.exit_code)


def note(
    context: typer.Context,
    run: Run,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="It replaces the run's notes. '' clears them.")],
    where: Where = None,
    root: Root = None,
    without: Without = None,
) -> None:
    """Set a run's notes, here and in its mirrors, also while it is live."""
    from milepost.core.store.labels import wanted_labels

    wanted = wanted_labels(notes=text)
    housekeeper = _housekeeper(context, root, without)
    outcome = _Outcome()
    for name in housekeeper.meeting(housekeeper.expand(run), where):
        with outcome.trying():
            target = housekeeper.find(name)
            notes = housekeeper.label(target, lambda log: log.edited(wanted), on_all=False).notes or ""
            say(f"{target.name}: {' '.join(notes.split()) or '(no notes)'}")
            if notes != "".join(wanted["notes"]):
                warn("a mirror had notes that the folder had not seen, so they are kept. To replace them, repeat this")
    raise typer.Exit(outcome.exit_code)


def mv(
    context: typer.Context,
    run: Run,
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name.")],
    root: Root = None,
    without: Without = None,
) -> None:
    """Rename a run, here and in its mirrors. It then resumes under the new name."""
    housekeeper = _housekeeper(context, root, without)
    matches = housekeeper.expand(run)
    if len(matches) > 1:
        raise UsageError(f"{run!r} must name one run here, but it matches {len(matches)}: {listed(matches)}")
    housekeeper.rename(matches[0], new)
    say(f"Renamed {matches[0]} to {new}")


def rm(
    context: typer.Context,
    runs: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Names, folders or globs ('lr-*').")] = None,
    where: Where = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    root: Root = None,
    without: Without = None,
) -> None:
    """Remove runs with their checkpoints, here and in their mirrors. It lists what goes, and asks."""
    if not runs and not where:
        raise UsageError("name at least one run or glob, or choose runs with --where")
    housekeeper = _housekeeper(context, root, without)
    outcome = _Outcome()
    texts = []
    finished = set()
    for given in runs or ["*"]:
        with outcome.trying():
            if housekeeper.finish_removal(given):
                say(f"Removed the rest of {given}")
                finished.add(given)
            with _unless_finished(given, finished):
                texts += housekeeper.expand(given)
    targets: dict[object, tuple[str, Target]] = {}  # A run may be named twice.
    for text in housekeeper.meeting(texts, where):
        with outcome.trying(), _unless_finished(text, finished):
            target = housekeeper.find(text)
            housekeeper.check_removable(target)
            place = text if target.folder is None else os.path.realpath(target.folder.path.parent)
            targets[place, target.name] = text, target
    for _, target in targets.values():
        say(target.name)
        for line in _what_goes(target):
            say(f"  {line}")
    if targets and not yes:
        _ask(len(targets))
    for text, target in targets.values():
        with outcome.trying():
            housekeeper.remove(text, target)
            say(f"Removed {target.name}")
    raise typer.Exit(outcome.exit_code)


def _unless_finished(text: str, finished: set[str]) -> AbstractContextManager[None]:
    """That there is no such run is no error where its remains have just been removed."""
    return suppress(NotFoundError) if text in finished else nullcontext()


def _what_goes(target: "Target") -> Iterator[str]:
    folder = target.folder
    if folder is not None and folder.path.is_symlink():
        yield f"the link {folder.path}, but not {os.path.realpath(folder.path)}, where it leads"
    elif folder is not None:
        count = len(folder.all_checkpoints())
        checkpoints = f"{count} checkpoint{'' if count == 1 else 's'}"
        if folder.pinned():
            checkpoints += f", {len(folder.pinned())} of them pinned"
        yield f"{folder.path} ({_bytes_under(folder.path) / 2**20:,.1f} MiB, {checkpoints})"
    for copy in target.all_copies():
        yield copy.place
        if copy.follows is not None:
            yield f"but not {copy.follows}, from which a sync would bring it back"


def _bytes_under(path: Path) -> int:
    size = 0
    for place, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(place, name)).st_size
    return size


def _ask(count: int) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise UsageError("nothing was removed, since there is no terminal to ask in. To remove all this, add --yes")
    sys.stdout.flush()
    # Not on stdout, which may go to a file.
    print(f"Remove {'this run' if count == 1 else f'these {count} runs'} for good? [y/N] ", end="", file=sys.stderr)
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise MilepostError("nothing was removed")
