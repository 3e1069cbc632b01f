"""The errors that Milepost raises on purpose, and help with their wording."""

import difflib
import importlib.util
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral


class MilepostError(Exception):
    """A failure whose message says all that a user needs, so commands print it without a traceback."""

    exit_code = 1


class UsageError(MilepostError, ValueError):
    """Bad usage or config, or a refused change.

    `keys` are the dotted config keys that it is about, so that a command line can say which file set them. A group
    stands for all the keys in it, and `*` for a name that the code cannot know, such as a callback's.
    """

    exit_code = 2

    def __init__(self, *args: object, keys: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.keys = tuple(keys)


class NotFoundError(UsageError, KeyError):
    """An unknown run, checkpoint or metric."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes.


class UnnamedClassError(UsageError):
    """A checkpoint needs code that the user has not named. `options` are the words to add to the command."""

    def __init__(self, *args: object, options: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.options = tuple(options)


class UnreachableError(MilepostError):
    """A database or a bucket does not answer, or refuses. It says nothing about the runs in it."""


class DamageError(MilepostError):
    """A stored file is not what was written."""


class DamageWarning(UserWarning):
    """Part of a journal is damaged, and the rest was read."""


class NewerFormatError(MilepostError):
    """A later Milepost wrote this. Unlike damage it is never passed over, since the data is good."""

    def __init__(self, where: object, found: int, known: int) -> None:
        super().__init__(f"{where} has format {found}, but this Milepost reads up to {known}. Upgrade Milepost.")


class StateError(MilepostError, ValueError):
    """State that cannot be stored, or a checkpoint that does not fit the state it is loaded into."""


class WriteError(MilepostError, OSError):
    """A file could not be written. It is made like an OSError: from the errno, its text and the file."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


@contextmanager
def concerning(*keys: str) -> Iterator[None]:
    """Give these keys to a refusal that has none. Code that is handed a path or a name cannot know its key."""
    try:
        yield
    except UsageError as error:
        if not error.keys:
            error.keys = keys
        raise


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `word`, with a leading space; empty if none is known."""
    names = sorted(known)
    by_case = {name.lower(): name for name in names}
    near = [by_case[match] for match in difflib.get_close_matches(word.lower(), by_case, n=3, cutoff=0.5)]
    longer = [name for name in names if word.lower() in name.lower()]
    if not near:
        near = longer[:3]
    elif len(word) >= 3 and not set(near) & set(longer):  # `EMA` is spelt more like `Image` than like `EMACallback`.
        near = [*(name for name in longer if name.lower().startswith(word.lower())), *near][:3]
    if near:
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return ""
    return f" Known: {listed([repr(name) for name in names])}."


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first names, for a message."""
    if len(names) > most:
        return ", ".join([*names[:most], "…"])
    return ", ".join(names)


def counted(count: int, noun: str) -> str:
    """`1 point` or `2,000 points`, for a message."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def require_whole(what: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:  # A mere folder of that name, as W&B leaves in projects, has no origin.
        raise UsageError(
            f"{purpose} needs {module}, which is not installed. To get Milepost's `{extra}` extra: "
            f"pip install {shlex.join(_requirements(extra) or [module])}"
        )


def _requirements(extra: str) -> list[str]:
    """What an extra stands for. Naming Milepost itself would send pip to PyPI, where it is not."""
    from importlib import metadata  # Slow to import, and needed only on the way to an error.

    try:
        lines = metadata.requires("milepost") or []
    except metadata.PackageNotFoundError:
        return []
    return [line.partition(";")[0].strip() for line in lines if line.replace('"', "'").endswith(f"extra == '{extra}'")]
