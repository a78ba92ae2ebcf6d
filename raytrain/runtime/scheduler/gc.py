"""Removes what no attempt accounts for: workers, placement groups, and killed processes' temporary files."""

import tempfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup

from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.store.attempts import AttemptId
from raytrain.utils.scratch import clear_abandoned

TRAINER_PREFIX = "trainer-"
_ATTEMPT_TAGS = 1024


def group_tag(home: Home, attempt: AttemptId) -> int:
    """Ray Train cannot name its placement group, so the few MB that it reserves say whose it is."""
    return _home_tag(home) * _ATTEMPT_TAGS + zlib.crc32(repr(tuple(attempt)).encode()) % _ATTEMPT_TAGS


def _home_tag(home: Home) -> int:
    return 1025 + 2 * (int(home.id, 16) % 8192)  # odd, so that the bytes are never a round number


def remove_leaks(home: Home, trainers: Collection[str] = (), attempts: Collection[AttemptId] = ()) -> None:
    """The names are those of this home's namespace alone."""
    for name in map(str, ray.util.list_named_actors()):
        if name.startswith(TRAINER_PREFIX) and name not in trainers:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))
    ours, in_use = _home_tag(home), {group_tag(home, attempt) for attempt in attempts}
    for group_id, group in ray.util.placement_group_table().items():
        bundle: dict[str, float] = next(iter(group["bundles"].values()), {})
        tag = int(bundle["memory"]) if bundle.keys() == {"memory"} else 0
        if group["state"] != "REMOVED" and tag // _ATTEMPT_TAGS == ours and tag not in in_use:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def clear_this_node() -> None:
    clear_abandoned(Path(tempfile.gettempdir()), node_folder() / "checkpoints", node_folder() / "shards")


class TempFiles:
    def __init__(self, home: Home, home_node: str) -> None:
        self._home, self._home_node = home, home_node
        self._clean: set[str] = set()
        self._dying: set[str] = set()

    def note_a_death_on(self, nodes: Collection[str]) -> None:
        self._dying.update(nodes)

    def clear(self, nodes: Collection[str]) -> None:
        """A death is followed up at the next call but one, by when the process is gone."""
        home = self._home
        clear_abandoned(home.root, home.scratch, home.tokenizers, home.base_models, home.bundles)
        clear_this_node()
        for node in set(nodes) - self._clean - {self._home_node}:
            actors.start_task(node, clear_this_node, alone=True)
        self._clean, self._dying = set(nodes) - self._dying, set()
