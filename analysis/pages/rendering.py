"""The templates of the report and the live page, and how values are written in them."""

import json
import time
from functools import cache
from typing import Any

import jinja2

from milepost.core.errors import counted
from milepost.core.store.plain_data.plain import ABSENT
from milepost.core.store.plain_data.redaction import redact

_MAX_TEXT = 300


def render(template: str, **values: Any) -> str:
    return encodable(_environment().get_template(f"{template}.jinja").render(values))


def encodable(text: str) -> str:
    """A folder's name is any bytes."""
    return text.encode(errors="backslashreplace").decode()


def shown(value: Any) -> str:
    """A config's value, or any other text of the user's."""
    if value is ABSENT:
        return "—"
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    text = redact(value)
    if len(text) > _MAX_TEXT:
        return f"{text[:_MAX_TEXT]}…"
    return text


def _brief(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}"
    return shown(value)


def _date(seconds: float | None) -> str:
    if seconds is None:
        return ""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, TypeError, ValueError):
        return str(seconds)


def _count(value: Any, noun: str = "") -> str:
    if not isinstance(value, int):
        return ""
    if noun:
        return counted(value, noun)
    return f"{value:,}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("milepost.analysis.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(shown=shown, brief=_brief, date=_date, count=_count)
    environment.globals.update(ABSENT=ABSENT)
    return environment
