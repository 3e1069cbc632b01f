"""The options and arguments that several commands share."""

import atexit
import gc
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from milepost.core.errors import NotFoundError, UsageError

Root = Annotated[
    str | None,
    typer.Option(
        "--root",
        metavar="FOLDER|URL",
        help="Where the runs are: a folder, a MongoDB URL or s3://BUCKET/PREFIX. Default: MILEPOST_ROOT, else ./runs.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="RUN", help="Names, globs ('lr-*') or folders. With --tag or --where, by default all."),
]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with this tag, as in ls.")]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="KEY=VALUE", help="Only runs that meet this, as in ls: 'lr>1e-4'."),
]
Command = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND", help="The training command, such as: python train.py")
]
Reference = Annotated[
    str, typer.Argument(metavar="REF", help="RUN (its latest checkpoint), RUN@STEP, RUN@best or a path.")
]
OwnMethod = Annotated[
    str | None,
    typer.Option("--method", metavar="MODULE:CLASS", help="The run's method, if it is your own. Also FILE.py:CLASS."),
]
OwnNet = Annotated[
    str | None,
    typer.Option("--net", metavar="MODULE:CLASS", help="The run's network, if it is your own. Also FILE.py:CLASS."),
]


def root_of(context: typer.Context, root: str | None) -> str | None:
    """The command's own `--root`, else the one before the command's name."""
    return root or context.obj


def over_many_runs(context: typer.Context) -> None:
    """For a short command that may read thousands of runs, and in which Python's search for garbage finds little."""
    context.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # Or it searches once more as the process ends.


def folder_root(context: typer.Context, root: str | None, *, must_exist: bool = False) -> Path:
    """The root, for a command that needs the run folders themselves."""
    from milepost.core.store.root import resolve_root
    from milepost.observers.outlets.mongo.address import is_mongo_url

    given = root_of(context, root)
    if is_mongo_url(given or os.environ.get("MILEPOST_ROOT", "")):
        raise UsageError(f"`milepost {context.info_name}` works on run folders, so --root must be a folder")
    folder = resolve_root(given)
    if must_exist and not folder.is_dir():
        raise NotFoundError(f"there is no folder {folder}. Name the one that holds the runs with --root")
    return folder
