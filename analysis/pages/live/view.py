"""What the page is asked to show. All of it is in the address, so that a link gives the same view."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec

from milepost.core.errors import UsageError

_LISTS = ("column", "flip")


class View(msgspec.Struct, frozen=True):
    token: str = ""
    tab: Literal["charts", "table", "media", "lineage", "sweeps"] = "charts"

    # The runs.
    sweep: str = ""  # Only its trials are shown. The tab of sweeps shows the newest by default.
    filter: str = ""
    sort: str = "-created"
    page: Annotated[int, msgspec.Meta(ge=1)] = 1
    column: tuple[str, ...] | None = None  # The table's metrics. None leaves the choice to the page.
    select: Literal["all", "none"] = "all"
    flip: tuple[str, ...] = ()  # The runs to which `select` does not apply.
    group: str = ""
    bands: bool = True

    # The charts and media.
    metric: str = ""  # Narrows them by name.
    x: str = ""  # By default the step, unless a run has asked for another axis.
    smooth: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    scale: Literal["auto", "linear", "log"] = "auto"
    tails: bool = False
    start: float = -math.inf
    stop: float = math.inf
    zoomed: str = "step"  # The axis that `start` and `stop` lie on.
    step: int | None = None  # Of the media. None is the newest.

    rung: Annotated[int, msgspec.Meta(ge=1)] | None = None  # Of a sweep's scores. None is each trial's last.

    # What is opened in the lineage.
    run: str = ""
    checkpoint: str = ""  # As `STEP-ATTEMPT`.

    @property
    def log(self) -> bool | None:
        """Whether y is to be logarithmic. None leaves that to the values."""
        return None if self.scale == "auto" else self.scale == "log"

    @property
    def is_zoomed(self) -> bool:
        return math.isfinite(self.start) or math.isfinite(self.stop)

    @property
    def unzoomed(self) -> "View":
        return msgspec.structs.replace(self, start=-math.inf, stop=math.inf, zoomed="step")

    def selects(self, name: str) -> bool:
        return (self.select == "all") != (name in self.flip)

    def query(self, **changes: object) -> str:
        """The end of the address of this view, with these changes."""
        fields = msgspec.structs.asdict(self) | changes
        fields = {name: _spelled(value) for name, value in fields.items() if value != getattr(_DEFAULT, name)}
        return "?" + urlencode(fields, doseq=True, errors="surrogateescape")


_DEFAULT = View()


def parse_view(query: Mapping[str, Sequence[str]]) -> View:
    fields: dict[str, object] = {name: values[-1] for name, values in query.items() if values[-1]}
    for name in _LISTS:
        if name in query:
            fields[name] = [value for value in query[name] if value]
    try:
        view = msgspec.convert(fields, View, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"the address does not describe a view: {error}") from None
    if not view.start < view.stop:
        raise UsageError(f"the address zooms from {view.start:g} to {view.stop:g}, and nothing lies between them")
    return view


def _spelled(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    if value in ((), []):
        return ""  # An empty list would leave the field out, and so give it its default.
    return value
