from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import UsageError
from milepost.observers.outlets.mongo.address import parse_address
from tests.support.mangling import seeded

PIECES = ["", *"@:/?%,&=[]!. \0\ud800é", "%00", "%2F", "%ff", "://", "db", "9" * 5000]


@seeded(150)
@given(st.lists(st.sampled_from(PIECES), min_size=6, max_size=6), st.sets(st.integers(0, 5), max_size=2))
def test_a_mistyped_address_is_read_or_refused_and_its_password_is_never_shown(pieces, mistyped):
    parts = ["mongodb://", "me", ":hunter2", "@127.0.0.1:1", "/runs", "?w=1"]
    text = "".join(part + (pieces[index] if index in mistyped else "") for index, part in enumerate(parts))
    try:
        address = parse_address(text)
        shown = f"{address} {address!r} {address.scrub(text)}"
        assert address.database.isprintable() and not set(address.database) & set('/\\. "$')
    except UsageError as error:
        shown = str(error)
        assert mistyped
    assert "hunter2" not in shown
