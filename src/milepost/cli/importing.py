"""The command that turns TensorBoard's logs into runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Json, Root, folder_root
from milepost.cli.output import print_json, say, warn
from milepost.core.errors import MilepostError, UsageError, require_extra

if TYPE_CHECKING:
    from milepost.analysis.importing.tensorboard_logs import Imported
    from milepost.observers.outlets.mirrors import ChosenMirrors


def import_(
    context: typer.Context,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="TensorBoard's logs of one run, or a tree of them.")],
    name: Annotated[
        str | None, typer.Option(help="The run's name, or the start of several runs' names. Default: the folder's.")
    ] = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Turn TensorBoard's logs into runs, with their restarts, media and hparams. It can be repeated or interrupted."""
    require_extra("tensorboard", extra="tensorboard", purpose="`milepost import`")
    from milepost.analysis.importing.tensorboard_logs import import_logs
    from milepost.core.store.files import local_path
    from milepost.observers.outlets.mirrors import choose_mirrors

    place = folder_root(context, root)
    mirrors = choose_mirrors()
    results = []
    for result in import_logs(local_path(folder, "the folder to import"), place, name):
        results.append(result)
        if result.error is not None:
            warn(f"error: {result.error}")
        elif not as_json:
            say(_describe(result))
    if as_json:
        print_json([vars(result) for result in results])
    names = [result.name for result in results if result.error is None]
    if names:
        _send(mirrors, place, names)
    if len(names) < len(results):
        raise typer.Exit(UsageError.exit_code)


def _describe(result: "Imported") -> str:
    if result.was_there:
        return f"{result.name}: imported already from {result.source}"
    counts = f"{result.points:,} points and {result.media:,} media"
    if result.attempts > 1:
        counts += f" in {result.attempts} attempts, and {result.abandoned:,} more in abandoned tails,"
    return f"{result.name}: {counts} from {result.source}"


def _send(mirrors: "ChosenMirrors", root: Path, names: list[str]) -> None:
    """Unlike a training script, this waits until the mirrors have all."""
    errors: list[str | None] = []
    if mirrors.database is not None:
        from milepost.observers.outlets.mongo.sync import sync_root

        try:
            errors += [result.error for result in sync_root(root, mirrors.database, names)]
        except MilepostError as error:
            errors.append(str(error))
    if mirrors.restorer is not None:
        from milepost.observers.outlets.bucket.sync import send_root

        try:
            errors += [result.error for result in send_root(root, mirrors.restorer.bucket, names)]
        except MilepostError as error:
            errors.append(str(error))
    if any(errors):
        causes = "; ".join(error.rstrip(".") for error in errors if error)
        raise MilepostError(f"{root} has the runs, but a mirror does not: {causes}. Import again to send them")
