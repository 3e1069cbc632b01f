from tests.release.surface import LISTED, surface


def test_the_public_surface_is_the_listed_one():
    listed, found = set(LISTED.read_text().splitlines()), set(surface())
    assert sorted(listed - found) == [], "programs written against a release rely on these"
    assert sorted(found - listed) == [], "make these private, or keep them for good: python -m tests.release.surface"
