import json
import posixpath

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import DamageError, NewerFormatError
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import index_key, read_index
from tests.support.mangling import mangled_bytes, mangled_json, seeded

ENTRY = [[[0, 3, "00", "ab"]], 0, True]
BODY = {"uid": "u", "history": {"1": 5.0}, "pages": [], "recent": {"run.json": ENTRY}, "token": "cd"}


def signed(body):
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    return json.dumps({"format": 1, "checksum": checksum, **body}).encode()


@pytest.fixture
def bucket(url):
    return Bucket(url)


def files_in(bucket, stored):
    """None if the index is refused."""
    bucket.write_many([(index_key("a"), stored)])
    try:
        index = read_index(bucket, "a")
    except (DamageError, NewerFormatError):
        return None
    assert all(posixpath.normpath(key).startswith("a/data/") for key in index.keys())  # noqa: SIM118
    assert isinstance(index.uid, str) and all(isinstance(one, int | float) for one in index.history.values())
    return list(index.files())


def test_a_path_that_leads_out_of_the_run_is_refused(bucket):
    assert files_in(bucket, signed(BODY)) == ["run.json"]
    for path in ("../x", "/x", "a/../../x", "C:x", "a\\..\\x", ""):
        assert files_in(bucket, signed({**BODY, "recent": {path: ENTRY}})) is None


@seeded(25)
@given(st.data(), st.booleans())
def test_a_mangled_index_is_read_or_refused_whether_its_checksum_fits_or_not(bucket, data, fits):
    stored = signed(mangled_json(data, BODY)) if fits else mangled_bytes(data, signed(BODY))
    assert files_in(bucket, stored) in (None, ["run.json"], [] if fits else None)
