"""The commands that carry runs into MongoDB or a bucket."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from milepost.cli.options import Json, Root, folder_root
from milepost.cli.output import print_json, say, warn
from milepost.core.errors import UsageError


def sync(
    context: typer.Context,
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            envvar=["MILEPOST_MONGO_URL", "MILEPOST_BUCKET_URL"],
            help="mongodb://…/db, host:port:db, or s3://bucket/prefix.",
        ),
    ],
    fetch: Annotated[
        str | None, typer.Option(metavar="RUN", help="Send nothing, but get all of this run, or of a glob of runs.")
    ] = None,
    root: Root = None,
    json: Json = False,
) -> None:
    """Mirror every run under the root. It sends only what is missing, so it can be repeated or interrupted."""
    address: Any
    results: list[Any]
    if url.lower().startswith("s3:"):
        from milepost.analysis.reading.lookup import expand
        from milepost.analysis.reading.runs import RunsInBucket
        from milepost.observers.outlets.bucket.client import Bucket
        from milepost.observers.outlets.bucket.sync import Sent, fetch_run, send_root

        address = Bucket(url)
        folder = folder_root(context, root, must_exist=fetch is None)
        if fetch is not None:
            names = expand([fetch], RunsInBucket(url), address)
            for name in names:
                fetch_run(folder, address, name)
                if not json:
                    say(f"{folder / name} is up to date with {address}")
            if json:
                print_json([vars(Sent(name)) for name in names])
            return
        results = send_root(folder, address)
    elif fetch is not None:
        raise UsageError("--fetch needs a bucket: milepost sync s3://BUCKET/PREFIX --fetch RUN")
    else:
        from milepost.observers.outlets.mongo.address import parse_address
        from milepost.observers.outlets.mongo.sync import sync_root

        address = parse_address(url)
        folder = folder_root(context, root, must_exist=True)
        results = sync_root(folder, address)
    if json:
        print_json([vars(result) for result in results])
    else:
        say(f"{sum(result.error is None for result in results)} of {len(results)} runs in {folder} are in {address}")
    for result in results:
        if result.error is not None:
            warn(f"error: run {result.name!r}: {result.error}")
    raise typer.Exit(int(any(result.error for result in results)))


def board(
    context: typer.Context,
    url: Annotated[
        str | None,
        typer.Argument(metavar="[URL]", envvar="MILEPOST_MONGO_URL", help="A database. Default: start a local one."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Omniboard's port; 0 is any. Default: 9000 if it is free."),
    ] = None,
    root: Root = None,
) -> None:
    """Show the runs in Omniboard, on this machine only, and follow them until Ctrl-C."""
    from milepost.analysis.reading.metrics import interesting
    from milepost.observers.outlets.board.serve import serving
    from milepost.observers.outlets.mongo.address import parse_address

    address = None if url is None else parse_address(url)
    folder = folder_root(context, root, must_exist=True)
    with suppress(KeyboardInterrupt), serving(folder, address, port, interesting) as running:
        # The one secret that is meant to be printed, and `say` would hide it. A pipe must not hold it back.
        print(f"Omniboard is at {running.url} (keep it to yourself; Ctrl-C ends it)", flush=True)
        running.follow()
