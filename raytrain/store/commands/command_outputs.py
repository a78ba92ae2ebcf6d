"""Where the files are that commands wrote on nodes, and whether anybody has fetched them."""

import msgspec

from raytrain.store.attempts import AttemptId
from raytrain.types.commands import CommandOutput
from raytrain.utils.sqlite import Database


class CommandOutputs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def _select(self, condition: str, *values: object) -> list[CommandOutput]:
        rows = self._db.rows(f"SELECT run_id AS run, * FROM command_outputs WHERE {condition}", *values)
        return [msgspec.convert(dict(row), CommandOutput, strict=False) for row in rows]

    def of(self, run_id: str) -> list[CommandOutput]:
        return self._select("run_id = ? ORDER BY attempt", run_id)

    def left_on_nodes(self) -> list[CommandOutput]:
        """Those of attempts that are over, and of runs that were removed."""
        return self._select(
            "is_on_node AND (run_id, attempt) NOT IN "
            "(SELECT run_id, number FROM attempts WHERE ended_at IS NULL)"
        )

    def is_any_on_its_way(self) -> bool:
        return any(each.files is None and not each.trouble for each in self.left_on_nodes())

    def note_folder(self, attempt: AttemptId, host: str, space: str | None, folder: str) -> None:
        self._db.write(
            "INSERT INTO command_outputs (run_id, attempt, host, space, folder) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (run_id, attempt) DO UPDATE SET folder = excluded.folder",
            *attempt,
            host,
            space,
            folder,
        )

    def _set(self, output: CommandOutput, assignments: str, *values: object) -> None:
        sql = f"UPDATE command_outputs SET {assignments} WHERE run_id = ? AND attempt = ?"
        self._db.write(sql, *values, output.run, output.attempt)

    def note_collected(self, output: CommandOutput, files: int, size: int) -> None:
        self._set(output, "files = ?, bytes = ?, trouble = NULL", files, size)

    def note_trouble(self, output: CommandOutput, trouble: str | None) -> None:
        self._set(output, "trouble = ?", trouble)

    def note_fetched(self, output: CommandOutput) -> None:
        self._set(output, "is_fetched = 1")

    def note_freed(self, output: CommandOutput) -> None:
        with self._db.transaction():
            self._set(output, "is_on_node = 0")
            self._db.write(
                "DELETE FROM command_outputs WHERE NOT is_on_node AND run_id NOT IN (SELECT id FROM runs)"
            )
