"""The page's server. It listens on loopback, only reads, and answers nothing without its token.

One thread does all the work, since a run's readers serve only one.
"""

import asyncio
import errno
import gc
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode

import msgspec
from tornado import httpserver, netutil, web

from milepost.analysis.pages.gallery import picture_of, text_of
from milepost.analysis.pages.live.catalogue import Catalogue
from milepost.analysis.pages.live.charts import chart_of
from milepost.analysis.pages.live.screen import MAX_CHARTS, MAX_DRAWN, MAX_TRIALS, Screen
from milepost.analysis.pages.live.sweep_scores import scores_of
from milepost.analysis.pages.live.view import View, parse_view
from milepost.analysis.pages.rendering import render
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.metrics import is_bookkeeping
from milepost.analysis.reading.runs import Runs
from milepost.core.errors import MilepostError, NotFoundError, UnreachableError, UsageError
from milepost.core.notices import logger

DEFAULT_PORT = 8765
_HOST = "127.0.0.1"
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'"
)
_REFUSAL = (
    "This address lacks the right token. `milepost view` makes a new one each time: open the address it printed, "
    "or put that token into this address to keep the view."
)

Query = dict[str, list[str]]
Answer = tuple[str | bytes, str]  # The content and its type.


class Site:
    """What each path answers."""

    def __init__(self, runs: Runs) -> None:
        self.token = secrets.token_hex(16)
        self._catalogue = Catalogue(runs)
        self._outage = ""  # Why the last refresh failed.
        self._screen_at = lru_cache(maxsize=4)(lambda view, revision: Screen(self._catalogue, view))
        self._html_of = lru_cache(maxsize=4)(self._render)
        self._text_of = lru_cache(maxsize=500)(text_of)

    def page(self, query: Query) -> Answer:
        screen: str | bytes = ""
        problem = ""
        try:
            screen, _ = self.screen(query)
        except (MilepostError, OSError) as error:  # The page tells it, and keeps trying.
            problem = str(error)
        location = self._catalogue.runs.location
        return render("page.html", token=self.token, location=location, screen=screen, problem=problem), "text/html"

    def screen(self, query: Query) -> Answer:
        view = parse_view(query)
        try:
            self._catalogue.refresh(self._screen(view).shown_names)
        except UnreachableError as error:
            self._outage = str(error)
            self._catalogue.forget_all()  # What could not be read just now would pass for empty or damaged.
            raise
        self._outage = ""
        if self._catalogue.unread:
            gc.freeze()  # Or each collection would walk the configs of thousands of runs.
        return self._html_of(self._screen(view), len(self._catalogue.unread)), "text/html"

    def chart(self, query: Query) -> Answer:
        self._require_place()
        chart = chart_of(self._screen(parse_view(query)), _value(query, "name"))
        return msgspec.json.encode(chart), "application/json"

    def scores(self, query: Query) -> Answer:
        scores = scores_of(self._screen(parse_view(query)), _value(query, "name"))
        return msgspec.json.encode(scores), "application/json"

    def picture(self, query: Query) -> Answer:
        self._require_place()
        entry = self._catalogue.entries.get(_value(query, "run"))
        if entry is not None:
            for item in entry.media.get(_value(query, "name"), ()):
                if _identity(item) == _value(query, "item"):
                    return picture_of(item)
        raise NotFoundError("the run no longer has this picture")

    def script(self, query: Query) -> Answer:
        script = _scripts().get(_value(query, "name"))
        if script is None:
            raise UsageError("the page has no such script")
        return script.read_bytes(), "text/javascript"

    def _require_place(self) -> None:
        if self._outage:
            raise UnreachableError(self._outage)

    def _screen(self, view: View) -> Screen:
        screen: Screen = self._screen_at(view, self._catalogue.revision)
        return screen

    def _render(self, screen: Screen, unread: int) -> str:
        return render(
            "screen.html",
            screen=screen,
            view=screen.view,
            colours=screen.colours,
            location=self._catalogue.runs.location,
            total=len(self._catalogue.entries),
            unread=unread,
            picture_address=self._picture_address,
            text_of=self._text_of,
            is_bookkeeping=is_bookkeeping,
            limits={"drawn": MAX_DRAWN, "charts": MAX_CHARTS, "trials": MAX_TRIALS},
        )

    def _picture_address(self, run: str, name: str, item: MediaItem) -> str:
        query = {"token": self.token, "run": run, "name": name, "item": _identity(item)}
        return f"picture?{urlencode(query, errors='surrogateescape')}"


class _Handler(web.RequestHandler):
    def initialize(self, site: Site) -> None:
        self._site = site

    def set_default_headers(self) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("Cache-Control", "private, no-cache")

    def get(self, path: str) -> None:
        query = parse_qs(self.request.query, keep_blank_values=True, errors="surrogateescape")
        token = query.get("token", [""])[-1]
        if not secrets.compare_digest(token.encode(errors="replace"), self._site.token.encode()):
            return self._answer(403, _REFUSAL, "text/plain")
        try:
            self._answer(200, *getattr(self._site, path or "page")(query))
        except (MilepostError, OSError) as error:
            status = 400
            text = str(error)
            if not isinstance(error, UsageError):
                status = 503
                text = f"{text.rstrip('.')}. The page keeps trying."
            self._answer(status, text.encode(errors="backslashreplace"), "text/plain")

    def _answer(self, status: int, content: str | bytes, content_type: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", f"{content_type}; charset=utf-8")
        self.write(content)

    def log_exception(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, web.HTTPError):  # Tornado's own line would have the address, and so the token.
            logger.error(f"the page failed on {self.request.path}", exc_info=error)

    def write_error(self, status_code: int, **details: Any) -> None:
        self._answer(status_code, "The page's server failed. The terminal of `milepost view` says why.", "text/plain")


def serve(runs: Runs, port: int | None, announce: Callable[[str], None]) -> None:
    """Until Ctrl-C. `announce` is given the page's address once it can be opened."""
    site = Site(runs)
    site.screen({"token": [site.token]})  # A place that cannot be read fails here, and the first screen is ready.
    sockets = _listen(port)

    async def run() -> None:
        routes: Any = [(r"/(|screen|chart|scores|picture|script)", _Handler, {"site": site})]
        application = web.Application(routes, log_function=lambda handler: None)
        # The address lists the runs that are picked, and may be long.
        httpserver.HTTPServer(application, max_header_size=2**20, max_body_size=2**10).add_sockets(sockets)
        announce(f"http://{_HOST}:{sockets[0].getsockname()[1]}/?token={site.token}")
        await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(run())


def _listen(port: int | None) -> list[socket.socket]:
    wanted = DEFAULT_PORT if port is None else port
    try:
        return netutil.bind_sockets(wanted, _HOST)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return netutil.bind_sockets(0, _HOST)
        raise UsageError(f"cannot listen on port {port}: {error.strerror}. Give another with --port, or 0") from None


def _scripts() -> dict[str, Any]:
    # Found without importing Bokeh, which takes a second, and of which only the browser's half is used.
    bokeh = find_spec("bokeh")
    assert bokeh is not None and bokeh.origin is not None
    bundles = Path(bokeh.origin).parent / "server" / "static" / "js"
    own = files("milepost.analysis.pages.live")
    return {
        "bokeh": bundles / "bokeh.min.js",
        "bokeh-api": bundles / "bokeh-api.min.js",
        "page": own / "page.js",
        "charts": own / "charts.js",
        "sweeps": own / "sweeps.js",
    }


def _value(query: Query, name: str) -> str:
    if name not in query:
        raise UsageError(f"the address lacks `{name}`")
    return query[name][-1]


def _identity(item: MediaItem) -> str:
    return f"{item.step}-{item.digest}"
