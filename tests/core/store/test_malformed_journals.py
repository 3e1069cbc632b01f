import json
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.store.journal.journal_reader import JournalReader, glance_at_last_step
from tests.support.mangling import mangled_bytes, mangled_json, seeded

LAYOUTS, ROWS = [[0, ["a", "b"], False]], struct.pack("<qqddd", 0, 3, 0.0, 30.0, -30.0)
GROUPS, NUMBERS = [[["a", "b"], False]], [2, 1, 2, 1]
TRUE_POINTS = {("a", 1, 10), ("a", 2, 20), ("a", 3, 30), ("b", 1, -10), ("b", 2, -20), ("b", 3, -30)}


def signed(data):
    return data + struct.pack("<Q", checksum(data))


def frame(layouts=LAYOUTS, rows=ROWS):
    text = layouts if isinstance(layouts, bytes) else json.dumps(layouts).encode()
    payload = struct.pack("<I", len(text)) + text + rows
    return struct.pack("<4sIQ", b"MPJF", len(payload), checksum(payload)) + payload


def block(groups=GROUPS, numbers=NUMBERS):
    text = groups if isinstance(groups, bytes) else json.dumps(groups).encode()
    arrays = [struct.pack("<2d", *values) for values in ((0, 0), (10, 20), (-10, -20))]
    directory = struct.pack(f"<I{len(text)}s4q3Q", len(text), text, *numbers, *map(checksum, arrays))
    header = struct.pack("<4sIIIQQQ", b"MPJB", 1, 0, 2, len(directory), 48, checksum(directory))
    return signed(header) + directory + b"".join(arrays)


def write(folder, sealed, frames):
    (folder / "journal.sealed").write_bytes(sealed)
    (folder / "journal.open").write_bytes(signed(struct.pack("<4sIQQ", b"MPJO", 1, 1, len(sealed))) + frames)


def read(folder):
    """The points, on which both ways of reading must agree, and the damage."""
    glance_at_last_step(folder)
    reader = JournalReader(folder, warn=False)
    by_name = [(name, reader.points(name)) for name in reader.names]
    by_block = [item for one in reader.blocks() for item in one.points()]
    one, other = (
        {(name, *point) for name, part in parts for point in zip(part.steps, part.values, strict=True)}
        for parts in (by_name, by_block)
    )
    assert one == other and all(isinstance(name, str) and name.isprintable() for name in reader.names)
    return one, reader.damage


def test_a_journal_written_by_the_description_of_the_format_is_read(tmp_path):
    write(tmp_path, block(), frame())
    assert read(tmp_path) == (TRUE_POINTS, [])


@seeded(60)
@given(st.data(), st.sampled_from(["journal.open", "journal.sealed"]))
def test_mangled_bytes_never_give_a_wrong_point(tmp_path, data, name):
    write(tmp_path, block(), frame())
    (tmp_path / name).write_bytes(mangled_bytes(data, (tmp_path / name).read_bytes()))
    points, damage = read(tmp_path)
    assert points <= TRUE_POINTS
    assert damage or len(points) >= 4  # Only a last frame is lost in silence, as after a kill.


@seeded(60)
@given(st.data())
def test_a_senseless_frame_with_a_good_checksum_spares_what_came_before(tmp_path, data):
    write(tmp_path, block(), frame() + frame(mangled_json(data, LAYOUTS), data.draw(st.sampled_from([ROWS, ROWS[:9]]))))
    assert read(tmp_path)[0] == TRUE_POINTS


@seeded(80)
@given(st.data())
def test_a_senseless_block_with_good_checksums_spares_the_next(tmp_path, data):
    numbers = st.lists(st.sampled_from([0, 1, 2, -1, -2, 2**62]), min_size=4, max_size=4)
    odd = block(mangled_json(data, GROUPS)) if data.draw(st.booleans()) else block(numbers=data.draw(numbers))
    write(tmp_path, odd + block(), frame())
    assert read(tmp_path)[0] >= TRUE_POINTS


@pytest.mark.parametrize("text", [b"[" * 100_000, b'[[["a", "a"], false]]'], ids=["nested", "twice"])
def test_senseless_names_are_damage(tmp_path, text):
    write(tmp_path, block(text), frame(text))
    points, damage = read(tmp_path)
    assert not points and len(damage) == 2


def test_a_large_foreign_file_is_one_complaint_and_is_not_held_in_memory(tmp_path):
    write(tmp_path, b"MPJB" * 20_000 + bytes(32 << 20), b"")
    tracemalloc.start()
    try:
        points, damage = read(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not points and len(damage) == 1 and peak < 8 << 20
