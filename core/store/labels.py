"""A run's tags, notes, group and project, stored so that copies which were edited apart can be joined.

Labels are edited in the folder, in Omniboard, and on other machines that share a bucket. So each value is a mark with
an id, an edit drops the marks that it sees and adds new ones, and joining two copies is a union in which a dropped mark
stays dropped. That needs no clock, and may be repeated in any order.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.core.errors import UsageError
from milepost.core.store.names import is_plain
from milepost.core.store.plain_data.redaction import redact_text
from milepost.core.store.validation import parse_record

MAX_LABEL = 200  # Characters of a tag, a group or a project.
MAX_NOTES = 20_000
MAX_TAGS = 200

# The `given` kinds remember what the last launch asked for, so that the next applies only what it changes.
_Label = Literal["tags", "notes", "group", "project"]
_Given = Literal["given tags", "given notes", "given group", "given project", "given comment"]
_MarkId = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}-[0-9a-f]{16}$")]
Marks = dict[_MarkId, tuple[_Label | _Given, str] | None]

# By label, its values: any number of tags, and one or none of the others. A label that is missing is left as it is.
Wanted = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Labels:
    tags: tuple[str, ...] = ()
    notes: str | None = None
    group: str | None = None
    project: str | None = None


class _Record(TypedDict):
    marks: Marks


@dataclass(frozen=True)
class LabelLog:
    """Every mark that the run has had. One that was dropped has only its id left."""

    marks: Mapping[str, tuple[str, str] | None] = field(default_factory=dict)

    @classmethod
    def from_launch(cls, config: Mapping[str, Any], meta: Mapping[str, Any]) -> "LabelLog":
        """For a run that has no stored labels, such as one of format 1."""
        return cls().launched(given_in(config, meta))

    @classmethod
    def from_record(cls, record: Any, where: object) -> Self:
        return cls(parse_record(record, _Record, where)["marks"])

    def to_record(self) -> dict[str, Any]:
        return {"marks": dict(self.marks)}

    @property
    def labels(self) -> Labels:
        """Notes that were written on both sides are both kept. Of two groups or projects, the later counts."""
        return Labels(
            tags=self._values("tags"),
            notes="\n\n".join(self._values("notes")) or None,
            group=self._last("group"),
            project=self._last("project"),
        )

    def edited(self, wanted: Wanted) -> "LabelLog":
        """With exactly these values. Ids follow from the content, so whoever repeats an edit makes the same marks."""
        number = 1 + max(map(_number, self.marks), default=0)
        marks = dict(self.marks)
        for key, mark in self.marks.items():
            if mark is not None and mark[0] in wanted and mark[1] not in wanted[mark[0]]:
                marks[key] = None
        present = set(marks.values())
        for kind, values in wanted.items():
            for value in values:
                if (kind, value) not in present:
                    marks[f"{number}-{xxh3_64_hexdigest(json.dumps([kind, value]).encode())}"] = (kind, value)
        return LabelLog(marks)

    def tagged(self, add: Iterable[str] = (), remove: Iterable[str] = ()) -> "LabelLog":
        unwanted = set(remove)
        return self.edited({"tags": tuple(tag for tag in (*self._values("tags"), *add) if tag not in unwanted)})

    def launched(self, given: Wanted) -> "LabelLog":
        """With what this launch asks for and the last did not. So a relaunch undoes no edit."""
        wanted: dict[str, tuple[str, ...]] = {}
        for argument, values in given.items():
            before = self._values(f"given {argument}")
            if set(values) == set(before):
                continue
            wanted[f"given {argument}"] = values
            if argument in ("tags", "comment"):  # These take the place only of what they gave before.
                label = "notes" if argument == "comment" else argument
                kept = [one for one in wanted.get(label, self._values(label)) if one in values or one not in before]
                wanted[label] = (*kept, *(one for one in values if one not in before))
            else:
                wanted[argument] = values
        return self.edited(wanted)

    def forked(self) -> "LabelLog":
        """What a fork starts with. Notes are about one run, so they stay behind."""
        left = ("notes", "given notes", "given comment")
        return LabelLog({key: mark for key, mark in self.marks.items() if mark is not None and mark[0] not in left})

    def joined(self, other: "LabelLog") -> "LabelLog":
        marks = {**self.marks, **other.marks}
        marks.update((key, None) for key, mark in self.marks.items() if mark is None)
        return LabelLog(marks)

    def _last(self, kind: str) -> str | None:
        values = self._values(kind)
        return values[-1] if values else None

    def _values(self, kind: str) -> tuple[str, ...]:
        found = {key: mark[1] for key, mark in self.marks.items() if mark is not None and mark[0] == kind}
        if len(found) < 2:
            return tuple(found.values())
        if kind != "tags":  # Tags keep the order they were given in. The rest must read alike in every copy.
            found = {key: found[key] for key in sorted(found, key=lambda key: (_number(key), key))}
        return tuple(dict.fromkeys(found.values()))


def _number(mark_id: str) -> int:
    return int(mark_id.partition("-")[0])


def storable(text: str) -> str:
    """Without secrets, and without the lone surrogates of undecodable bytes, which MongoDB refuses."""
    return redact_text(text).encode(errors="backslashreplace").decode()


def given_in(config: Mapping[str, Any], meta: Mapping[str, Any], wanted: Wanted | None = None) -> Wanted:
    """`wanted`, with the config's list of `tags` and Sacred's `--comment`, of which nothing is refused."""
    given = dict(wanted or {})
    tags = config.get("tags")
    if isinstance(tags, list):
        given["tags"] = (*(storable(str(tag)) for tag in tags if tag != ""), *given.get("tags", ()))
    comment = meta.get("comment")
    if isinstance(comment, str) and comment.strip():
        given["comment"] = (storable(comment),)
    return given


def wanted_labels(tags: Any = None, notes: Any = None, group: Any = None, project: Any = None) -> Wanted:
    """What a user gave, checked and without secrets. None leaves a label as it is, and an empty one clears it."""
    wanted = {}
    if tags is not None:
        wanted["tags"] = _checked_tags(tags)
    for label, value in {"notes": notes, "group": group, "project": project}.items():
        if value is not None:
            text = _checked_text(label, value)
            wanted[label] = (text,) if text else ()
    return wanted


def _checked_tags(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        given = [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"tags takes a list of words, not a {type(given).__name__}", keys=["tags"])
    tags = tuple(dict.fromkeys(_checked_text("a tag", tag) for tag in given))
    if "" in tags:
        raise UsageError("a tag cannot be empty", keys=["tags"])
    if len(tags) > MAX_TAGS:
        raise UsageError(f"at most {MAX_TAGS} tags can be given at once, not {len(tags):,}", keys=["tags"])
    return tags


def _checked_text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be text, not a {type(value).__name__}", keys=[what])
    most = MAX_NOTES if what == "notes" else MAX_LABEL
    if len(value) > most:
        raise UsageError(f"{what} can have at most {most:,} characters, not {len(value):,}", keys=[what])
    text = storable(value.strip())
    if what != "notes" and not is_plain(text):
        raise UsageError(f"{what} must be one line of printable text, not {text!r:.80}", keys=[what])
    return text
