"""Clears the temporary files of killed processes, in the home and on every node."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from raytrain.home import Home
from raytrain.runtime import actors
from raytrain.runtime.environment import node_folder
from raytrain.scratch import clear_abandoned


def clear_this_node() -> None:
    clear_abandoned(Path(tempfile.gettempdir()), node_folder() / "checkpoints", node_folder() / "shards")


class Litter:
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
