"""Ends the workers and placement groups that no attempt accounts for."""

import zlib
from collections.abc import Collection
from contextlib import suppress

import ray
from ray.util.placement_group import PlacementGroup

from raytrain.home import Home
from raytrain.store.attempts import AttemptId

TRAINER_PREFIX = "trainer-"
_ATTEMPT_MARKS = 1024


def group_mark(home: Home, attempt: AttemptId) -> int:
    """Ray Train cannot name its placement group, so the few MB that it reserves say whose it is."""
    return _home_mark(home) * _ATTEMPT_MARKS + zlib.crc32(repr(tuple(attempt)).encode()) % _ATTEMPT_MARKS


def _home_mark(home: Home) -> int:
    return 1025 + 2 * (int(home.id, 16) % 8192)  # odd, so that the bytes are never a round number


def remove_leaks(home: Home, trainers: Collection[str] = (), attempts: Collection[AttemptId] = ()) -> None:
    """The names are those of this home's namespace alone."""
    for name in map(str, ray.util.list_named_actors()):
        if name.startswith(TRAINER_PREFIX) and name not in trainers:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))
    ours, in_use = _home_mark(home), {group_mark(home, attempt) for attempt in attempts}
    for group_id, group in ray.util.placement_group_table().items():
        bundle: dict[str, float] = next(iter(group["bundles"].values()), {})
        mark = int(bundle["memory"]) if bundle.keys() == {"memory"} else 0
        if group["state"] != "REMOVED" and mark // _ATTEMPT_MARKS == ours and mark not in in_use:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
