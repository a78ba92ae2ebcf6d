"""A program that is written against one release keeps working in every later one."""

from tests.release import surface


def test_the_public_surface_only_grows():
    current, promised = surface.current(), surface.promised()
    assert sorted(promised - current) == [], "these are promised, and must stay"
    assert sorted(current - promised) == [], "these are new: `make docs` promises them"
