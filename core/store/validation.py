"""Checking stored JSON against the annotations of the class that it stands for.

msgspec does that. It takes a tenth of pydantic's time to import, which `milepost.open` would have to pay.
The text is still parsed by `json`, because records hold NaN, Infinity and lone surrogates, which msgspec refuses.
"""

import dataclasses
import gc
from typing import Annotated, Any, TypeVar

import msgspec

from milepost.core.errors import DamageError

MAX_DEPTH = 64

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # Steps go into NumPy and MongoDB, which have 64 bits.
Seconds = Annotated[float, msgspec.Meta(ge=0, le=2e11)]  # Since the epoch. Dates end with the year 9999.

_Kind = TypeVar("_Kind")


def parse_record(record: Any, kind: type[_Kind], where: object) -> _Kind:
    """`record` as a `kind`, or a DamageError that names the field.

    A dataclass takes no other fields than its own. A TypedDict is a view: it passes over them, and leaves them out.
    """
    try:
        parsed = msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    except UnicodeEncodeError as error:  # msgspec trips over a lone surrogate while it words its refusal.
        raise DamageError(f"{where} is damaged: the text {error.object!r:.60} is out of place") from None

    if dataclasses.is_dataclass(kind):
        unknown = record.keys() - kind.__dataclass_fields__.keys()
        if unknown:  # msgspec would drop it, and the record would lose it when it is next written.
            raise DamageError(f"{where} is damaged: the field {min(unknown)!r:.60} is unknown")

    # msgspec does not look into `Any`, and what shows or compares a config recurses through it.
    if is_too_deep(record):
        name = next(name for name, value in record.items() if is_too_deep([value]))
        raise DamageError(f"{where} is damaged: the field {name!r:.60} is too deep")
    return parsed


def is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(1 + MAX_DEPTH):
        # The items of every list and the values of every dict, without a loop in Python: `ls` reads thousands.
        level = gc.get_referents(*level)
        if not level:
            return False
    return True
