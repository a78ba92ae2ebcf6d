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
from raytrain.utils.scratch import clear_abandoned

TRAINER_PREFIX = "trainer-"
_TAGS_PER_HOME = 1024


def group_tag(home: Home, leader: str) -> int:
    """Returns the bytes of memory, a few MB, that the placement groups of a worker's gangs are to reserve.

    Ray Train cannot name its placement group, so this amount tells which home and worker own the group.
    """
    leader_tag = zlib.crc32(leader.encode()) % _TAGS_PER_HOME
    return _home_tag(home) * _TAGS_PER_HOME + leader_tag


def _home_tag(home: Home) -> int:
    """It is odd, so that a tag is never a round number of bytes, as another job would reserve."""
    return 1025 + 2 * (int(home.id, 16) % 8192)


def remove_leaks(home: Home, workers_in_use: Collection[str] = ()) -> None:
    """Removes all of this home's workers and placement groups, except those that are given."""
    _kill_leaked_workers(workers_in_use)
    _remove_leaked_placement_groups(home, workers_in_use)


def _kill_leaked_workers(workers_in_use: Collection[str]) -> None:
    # Ray lists only the actors of this home's namespace.
    for name in map(str, ray.util.list_named_actors()):
        if name.startswith(TRAINER_PREFIX) and name not in workers_in_use:
            with suppress(ValueError):  # The worker has died since it was listed.
                ray.kill(ray.get_actor(name))


def _remove_leaked_placement_groups(home: Home, workers_in_use: Collection[str]) -> None:
    home_tag = _home_tag(home)
    tags_in_use = {group_tag(home, name) for name in workers_in_use}
    for group_id, group in ray.util.placement_group_table().items():
        first_bundle: dict[str, float] = next(iter(group["bundles"].values()), {})
        if group["state"] == "REMOVED" or first_bundle.keys() != {"memory"}:
            continue
        tag = int(first_bundle["memory"])
        if tag // _TAGS_PER_HOME == home_tag and tag not in tags_in_use:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def clean_this_node() -> None:
    clear_abandoned(Path(tempfile.gettempdir()), node_folder() / "checkpoints", node_folder() / "shards")


class TempFileCleaner:
    """Cleans the service's node every time, and another node when it is new or has lost a worker."""

    def __init__(self, home: Home, home_node: str) -> None:
        self._home = home
        self._home_node = home_node
        self._clean_nodes: set[str] = set()
        self._nodes_with_killed_worker: set[str] = set()

    def note_killed_worker(self, nodes: Collection[str]) -> None:
        self._nodes_with_killed_worker.update(nodes)

    def clean(self, nodes: Collection[str]) -> None:
        home = self._home
        clear_abandoned(home.root, home.scratch, home.tokenizers, home.base_models, home.bundles)
        clean_this_node()
        for node in set(nodes) - self._clean_nodes - {self._home_node}:
            actors.start_task(node, clean_this_node)
        # A worker that was just killed may still be alive, so its node is left for the next call.
        self._clean_nodes = set(nodes) - self._nodes_with_killed_worker
        self._nodes_with_killed_worker = set()
