"""The admin's settings, and the scheduler's last view of the machines."""

from typing import Any

import msgspec

from raytrain.store.columns import from_json, to_json
from raytrain.types.status import ClusterView, Settings
from raytrain.utils.sqlite import Database


class Cluster:
    def __init__(self, db: Database) -> None:
        self._db = db

    def _values(self) -> dict[str, Any]:
        return {name: from_json(value) for name, value in self._db.rows("SELECT name, value FROM settings")}

    def settings(self) -> Settings:
        return msgspec.convert(self._values(), Settings)

    def change_settings(self, **changes: Any) -> None:
        rows = [(name, to_json(value)) for name, value in changes.items()]
        self._db.write_many("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)

    def was_changed(self, name: str) -> bool:
        return name in self._values()

    def unusable_gpus(self) -> dict[str, str]:
        """The cause for each "node:index"."""
        text = self._db.value("SELECT value FROM views WHERE name = 'unusable'")
        return from_json(text or "{}", type=dict[str, str])

    def set_unusable_gpus(self, causes: dict[str, str]) -> None:
        self._db.write("INSERT OR REPLACE INTO views VALUES ('unusable', ?)", to_json(causes))

    def ray_address(self) -> str | None:
        address: str | None = self._db.value("SELECT value FROM views WHERE name = 'ray'")
        return address

    def set_ray_address(self, address: str) -> None:
        self._db.write("INSERT OR REPLACE INTO views VALUES ('ray', ?)", address)

    def is_stopping(self) -> bool:
        return bool(self._values().get("stopping"))

    def set_stopping(self, stopping: bool) -> None:
        self.change_settings(stopping=stopping)

    def view(self) -> ClusterView | None:
        text = self._db.value("SELECT value FROM views WHERE name = 'cluster'")
        return from_json(text, type=ClusterView) if text else None

    def set_view(self, view: ClusterView | None) -> None:
        with self._db.transaction(durable=False):
            self._db.write(
                "INSERT OR REPLACE INTO views VALUES ('cluster', ?)", to_json(view) if view else ""
            )
