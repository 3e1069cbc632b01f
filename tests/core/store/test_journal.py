import math
import random
import shutil
import struct
import tracemalloc
import warnings
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.errors import DamageWarning, NewerFormatError
from milepost.core.store.journal import frames, journal_writer
from milepost.core.store.journal.blocks import concatenate, with_checksum
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalFollower, JournalReader
from milepost.core.store.journal.journal_writer import JournalWriter, seal_abandoned

NAMES = ("a", "b/c", "ü.$")
calls = st.lists(
    st.tuples(st.integers(0, 2), st.dictionaries(st.sampled_from(NAMES), st.floats(), min_size=1)), max_size=30
)


def write(folder, logged, block_rows=7):
    """Log (step increment, values) pairs with a flush after each, and return every metric's (step, bits) pairs."""
    writer, step, expected = JournalWriter(block_rows), 0, {name: [] for name in NAMES}
    writer.start(folder)
    for increment, values in logged:
        step += increment
        writer.append(step, tuple(values), values.values())
        writer.flush()
        for name, value in values.items():
            expected[name].append((step, struct.pack("d", value)))
    return writer, expected


def pairs(points):
    return [(step, value.tobytes()) for step, value in zip(points.steps.tolist(), points.values, strict=True)]


def read(folder):
    reader = JournalReader(folder, warn=False)
    return {name: pairs(reader.points(name)) for name in NAMES}, reader


@pytest.fixture
def killed(tmp_path):
    """A journal with three sealed blocks and four frames, as a kill leaves it."""
    (tmp_path / "live").mkdir()
    logged = [(1, {"a": n / 3, "b/c": -n} if n % 3 else {"a": math.nan, NAMES[2]: n}) for n in range(25)]
    writer, expected = write(tmp_path / "live", logged)
    shutil.copytree(tmp_path / "live", tmp_path / "killed")
    writer.close()
    return tmp_path / "killed", expected


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(calls)
def test_every_point_comes_back_with_its_bits_before_and_after_closing(tmp_path_factory, logged):
    folder = tmp_path_factory.mktemp("journal")
    writer, expected = write(folder, logged)
    assert read(folder)[0] == expected
    writer.close()
    found, reader = read(folder)
    assert (found, reader.rows, reader.damage) == (expected, len(logged), [])


def test_an_open_block_cut_at_any_byte_reads_as_a_prefix(killed):
    folder, expected = killed
    whole, lengths = (folder / OPEN_NAME).read_bytes(), set()
    for size in range(len(whole) + 1):
        (folder / OPEN_NAME).write_bytes(whole[:size])
        found, reader = read(folder)
        assert all(found[name] == expected[name][: len(found[name])] for name in NAMES)
        assert bool(reader.damage) == (size < frames.HEAD_BYTES)  # The head is replaced whole, so no kill tears it.
        lengths.add(len(found["a"]))
    assert lengths == {21, 22, 23, 24, 25}


def test_a_sealed_file_cut_at_any_byte_is_reported_and_gives_no_wrong_point(killed):
    folder, expected = killed
    whole = (folder / SEALED_NAME).read_bytes()
    for size in range(len(whole)):
        (folder / SEALED_NAME).write_bytes(whole[:size])
        found, reader = read(folder)
        assert "cut short" in reader.damage[0]
        assert all(set(found[name]) <= set(expected[name]) for name in NAMES)


def test_any_flipped_byte_before_the_last_frame_is_reported_and_spares_the_rest(killed):
    folder, expected = killed
    for name in (SEALED_NAME, OPEN_NAME):
        whole = (folder / name).read_bytes()
        # Damage to the frame that declares the names takes the later ones along, but is still reported.
        for offset in range(len(whole) if name == SEALED_NAME else whole.rindex(b"MPJF")):
            (folder / name).write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x10]) + whole[offset + 1 :])
            found, reader = read(folder)
            assert reader.damage, (name, offset)
            assert len(found["a"]) >= 18 and all(set(found[key]) <= set(expected[key]) for key in NAMES)
        (folder / name).write_bytes(whole)


def test_damage_warns_with_the_file_and_the_steps(killed):
    folder, _ = killed
    data = bytearray((folder / SEALED_NAME).read_bytes())
    data[data.index(struct.pack("d", 10 / 3))] ^= 1
    (folder / SEALED_NAME).write_bytes(data)
    with pytest.warns(DamageWarning, match=r"journal\.sealed is damaged: points of steps 8 to 14"):
        JournalReader(folder).points("a")


def test_a_kill_while_sealing_loses_and_repeats_nothing(killed):
    folder, expected = killed
    sealed, opened = ((folder / name).read_bytes() for name in (SEALED_NAME, OPEN_NAME))
    seal_abandoned(JournalReader(folder))
    longer = (folder / SEALED_NAME).read_bytes()
    assert len(longer) > len(sealed) and read(folder)[0] == expected
    for size in range(len(sealed), len(longer) + 1, 29):
        (folder / SEALED_NAME).write_bytes(longer[:size])
        (folder / OPEN_NAME).write_bytes(opened)
        found, reader = read(folder)
        assert (found, reader.damage) == (expected, [])
        seal_abandoned(JournalReader(folder))
        assert read(folder)[0] == expected


def test_a_follower_gets_each_point_once_across_seals(tmp_path):
    writer = JournalWriter(block_rows=7)
    writer.start(tmp_path)
    follower, parts = JournalFollower(tmp_path), []
    for step in range(1, 101):
        writer.append(step, ("a", "b") if step % 2 else ("a",), [step] * (1 + step % 2))
        if step % 3 == 0 and not 40 < step < 70:
            writer.flush()
            parts += [batch["a"] for batch in follower.poll()]
    writer.close()
    parts += [batch["a"] for batch in follower.poll()]
    assert concatenate(parts).values.tolist() == list(range(1, 101))


def test_the_size_does_not_depend_on_the_pace(tmp_path):
    names, sizes = tuple(f"loss/{index}" for index in range(20)), []
    for flush_every in (1, 10_000):
        (folder := tmp_path / str(flush_every)).mkdir()
        writer = JournalWriter()
        writer.start(folder)
        for step in range(1, 2001):
            writer.append(step, names, np.arange(20.0))
            if step % flush_every == 0:
                writer.flush()
        writer.close()
        sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
    assert sizes[0] == sizes[1] < 9 * 20 * 2000


@pytest.mark.parametrize(("block_rows", "block_bytes"), [(7, 10_000), (1000, 7 * 32 - 5)])
def test_a_backlog_is_cut_into_blocks_by_rows_or_bytes(tmp_path, monkeypatch, block_rows, block_bytes):
    monkeypatch.setattr(journal_writer, "BLOCK_BYTES", block_bytes)
    writer = JournalWriter(block_rows)
    for step in range(25):
        writer.append(step, ("a",), [step])
    writer.start(tmp_path)
    writer.flush()
    reader = JournalReader(tmp_path)
    writer.close()
    assert [(block.rows, block.sealed) for block in reader.blocks()] == [(7, True)] * 3 + [(4, False)]
    assert reader.points("a").values.tolist() == list(range(25))


def test_sealed_blocks_are_read_without_posix_calls(killed, monkeypatch):
    monkeypatch.delattr("os.pread")
    monkeypatch.delattr("os.preadv")
    assert read(killed[0])[0] == killed[1]


def test_a_newer_format_is_refused(killed):
    (killed[0] / OPEN_NAME).write_bytes(with_checksum(frames.HEAD.pack(b"MPJO", 3, 0, 0)))
    with warnings.catch_warnings(action="error"), pytest.raises(NewerFormatError, match="format 3"):
        JournalReader(killed[0])


@pytest.mark.parametrize("flush_every", [1, 40, 1000])
@pytest.mark.parametrize("pool", [3, 30], ids=["layouts recur", "each is new"])
def test_names_that_vary_by_step_come_back_by_name_and_by_block(tmp_path, monkeypatch, pool, flush_every):
    monkeypatch.setattr(journal_writer, "_KNOWN_NAMES", 100)
    monkeypatch.setattr(journal_writer, "BLOCK_NAMES", 1700)
    draw = random.Random(0)
    writer = JournalWriter(block_rows=170)
    writer.start(tmp_path)
    expected = defaultdict(list)
    for step in range(1, 321):
        # Twins are always logged together, though in any place.
        names = [f"{number}/{twin}" for number in draw.sample(range(pool), min(pool - 1, 6)) for twin in "ab"]
        draw.shuffle(names)
        values = [draw.random() for _ in names]
        at = -step if step % 50 == 0 else step
        if at == step:
            writer.append(step, [*map(np.str_, names)], values)
        else:
            writer.append_drawn(step, at, tuple(names), values.copy, None)
        for name, value in zip(names, values, strict=True):
            expected[name].append((step, at, value))
        if step % flush_every == 0:
            writer.flush()
    writer.flush()
    reader = JournalReader(tmp_path)
    writer.close()
    by_block = [dict(block.points()) for block in reader.blocks()]
    assert set(reader.names) == set(expected)
    for name, logged in expected.items():
        for points in (reader.points(name), concatenate([block[name] for block in by_block if name in block])):
            assert list(zip(points.steps, points.drawn_at, points.values, strict=True)) == logged
    if pool == 30:  # Each row has twelve names.
        assert max(block.rows for block in reader.blocks()) <= 1700 // 12
    assert all(len(group.names) >= 2 for block in reader.blocks() for group in block.groups)


def test_ever_new_names_fill_neither_the_memory_nor_the_open_file(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_writer, "_KNOWN_NAMES", 100)
    monkeypatch.setattr(journal_writer, "BLOCK_BYTES", 50_000)
    writer = JournalWriter()
    writer.start(tmp_path)
    tracemalloc.start()
    try:
        for step in range(2000):
            writer.append(step, [f"{step:0500d}"], [step])
            if step % 20 == 0:
                writer.flush()
                assert (tmp_path / OPEN_NAME).stat().st_size < 60_000
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        writer.close()
    assert held < 500_000  # The names alone are twice that.
    assert len(JournalReader(tmp_path).names) == 2000


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """The open block of a killed run with a frame for each row, and an index after every fourth."""
    monkeypatch.setattr(frames, "INDEX_FRAMES", 4)
    (tmp_path / "live").mkdir()
    logged = [(1, {"a": n / 3, "b/c": -n} if n < 5 or n % 2 else {NAMES[2]: n}) for n in range(10)]
    writer, expected = write(tmp_path / "live", logged, block_rows=100)
    shutil.copytree(tmp_path / "live", tmp_path / "killed")
    writer.close()
    return tmp_path / "killed", expected


def test_an_index_spares_the_reader_a_checksum_for_each_frame(slow, monkeypatch):
    folder, expected = slow
    checked = []
    checksum = frames.checksum
    monkeypatch.setattr(frames, "checksum", lambda data: checked.append(data) or checksum(data))
    assert read(folder)[0] == expected
    assert len(checked) == 5  # All before the last index, that index twice, and the two frames after it.


def test_an_indexed_block_that_is_cut_is_continued_and_one_that_is_changed_is_reported(slow):
    folder, expected = slow
    path = folder / OPEN_NAME
    whole = path.read_bytes()
    for offset in range(frames.HEAD_BYTES, len(whole), 3):
        path.write_bytes(whole[:offset])
        reader = read(folder)[1]
        path.write_bytes(whole)
        reader.refresh()
        assert ({name: pairs(reader.points(name)) for name in NAMES}, reader.damage) == (expected, [])
        if offset < whole.rindex(b"MPJF"):
            path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x10]) + whole[offset + 1 :])
            found, reader = read(folder)
            assert reader.damage and all(set(found[name]) <= set(expected[name]) for name in NAMES)


@pytest.mark.parametrize("word", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("number", [-1, 5, 2**40])
def test_a_senseless_index_with_a_good_checksum_is_passed_over(slow, word, number):
    folder, expected = slow
    data = bytearray((folder / OPEN_NAME).read_bytes())
    payload = data.rindex(b"MPJI") + 16
    (size,) = struct.unpack_from("<I", data, payload - 12)
    struct.pack_into("<q", data, payload + 8 * word, number)
    struct.pack_into("<Q", data, payload - 8, frames.checksum(data[payload : payload + size]))
    (folder / OPEN_NAME).write_bytes(data)
    assert read(folder)[0] == expected
