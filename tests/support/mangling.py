"""Spoiling good files in seeded ways, for the property tests of readers. FUZZ_FACTOR=50 tries that many times more."""

import json
import math
import os
import struct
from functools import reduce

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest as checksum

_REMOVED = object()
_ODD_VALUES = [
    *(_REMOVED, None, True, 0, 1, 2, -1, 2**40, 10**30, 0.5, 1e300, math.nan, math.inf),
    *("", "x", "../../../out", "/out", "a\0b", "\ud800", "\x1b[2J", [], [[]], [1, 2], ["x"], {}, {"x": 1}),
    reduce(lambda inner, _: {"x": inner}, range(600), 1),
]


def seeded(examples):
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples * int(os.environ.get("FUZZ_FACTOR", 1)),
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


def mangled_bytes(data, good):
    """`good` with one stretch, which may reach its end, replaced by other bytes."""
    start = data.draw(st.integers(0, len(good)))
    new = data.draw(st.binary(max_size=8) | st.just(b"\xff" * 4))
    return good[:start] + new + good[start + data.draw(st.sampled_from([len(new), 1, len(good)])) :]


def mangled_json(data, good):
    """A copy of `good` in which one value is removed or replaced. Shallow and deep ones are about as likely."""
    holder = copy = json.loads(json.dumps(good))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 5))):
            break
        holder = holder[key]
    value = _ODD_VALUES[data.draw(st.sampled_from(range(len(_ODD_VALUES))))]
    if value is _REMOVED:
        del holder[key]
    else:
        holder[key] = value
    return copy


def checkpoint_parts(path):
    """A checkpoint's manifest and the bytes of its arrays, read by the description of the format alone."""
    data = path.read_bytes()
    manifest_at, size, index_at, rows = struct.unpack("<4Q", data[-48:-16])
    index = struct.iter_unpack("<3Q", data[index_at : index_at + 24 * rows])
    return json.loads(data[manifest_at : manifest_at + size]), [data[at : at + size] for at, size, _ in index]


def seal_checkpoint(path, manifest, arrays, edit_trailer=list):
    """Write a file whose checksums are all right, whatever it holds."""
    text, index, at = json.dumps(manifest).encode(), b"", 0
    for array in arrays:
        index += struct.pack("<3Q", at, len(array), checksum(array))
        at += len(array)
    fields = [1, at + len(text) + len(index) + 72, at, len(text), at + len(text), len(arrays), checksum(text + index)]
    trailer = struct.pack("<8s7Q", b"MILEPOST", *edit_trailer(fields))
    path.write_bytes(b"".join([*arrays, text, index, trailer, struct.pack("<Q", checksum(trailer))]))
