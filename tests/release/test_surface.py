"""A program that is written against one release keeps working in every later one."""

from ast import literal_eval

from tests.release import surface


def asks_for_less(line, current):
    """Making something optional breaks no program."""
    head, word, required = line.partition(" requires ")
    now = (each.removeprefix(head + word) for each in current if word and each.startswith(head + word))
    return any(set(literal_eval(each)) <= set(literal_eval(required)) for each in now)


def test_the_public_surface_only_grows():
    current = surface.current()
    lost = [line for line in sorted(surface.promised() - current.keys()) if not asks_for_less(line, current)]
    assert lost == [], "these are promised: a break removes its lines, and says so in CHANGELOG.md"
    assert sorted(surface.unpromised(current)) == [], "these are new: `make docs` promises them"
