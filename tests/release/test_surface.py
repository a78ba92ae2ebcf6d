"""A program that is written against one release keeps working in every later one."""

from ast import literal_eval

from tests.release import surface


def asks_for_less(line, current):
    """Making something optional breaks no program."""
    head, word, required = line.partition(" requires ")
    now = (each.removeprefix(head + word) for each in current if word and each.startswith(head + word))
    return any(set(literal_eval(each)) <= set(literal_eval(required)) for each in now)


def test_the_public_surface_only_grows():
    current, promised = surface.current(), surface.promised()
    lost = [line for line in sorted(promised - current) if not asks_for_less(line, current)]
    assert lost == [], "these are promised, and must stay"
    assert sorted(current - promised) == [], "these are new: `make docs` promises them"
