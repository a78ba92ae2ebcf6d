"""What a command's last start ran with: its code and its libraries."""

from msgspec.structs import replace

from raytrain.store.columns import from_json, to_json
from raytrain.types.commands import CodeFiles, CodeRecord
from raytrain.utils.sqlite import Database


class CommandRecords:
    def __init__(self, db: Database) -> None:
        self._db = db

    def set_code(self, run_id: str, code: CodeRecord) -> None:
        self._db.write(
            "INSERT INTO command_records (run_id, code, packed) VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET code = excluded.code, packed = excluded.packed",
            run_id,
            to_json(replace(code, packed=b"")),
            code.packed,
        )

    def set_libraries(self, run_id: str, libraries: dict[str, str]) -> None:
        self._db.write(
            "INSERT INTO command_records (run_id, libraries) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET libraries = excluded.libraries",
            run_id,
            to_json(libraries),
        )

    def summary(self, run_id: str) -> CodeRecord | None:
        """Its record without the files."""
        text = self._db.value("SELECT code FROM command_records WHERE run_id = ?", run_id)
        return from_json(text, type=CodeRecord) if text else None

    def files(self, run_id: str) -> CodeFiles:
        return CodeFiles.unpack(self._db.value("SELECT packed FROM command_records WHERE run_id = ?", run_id))

    def libraries(self, run_id: str) -> dict[str, str]:
        text = self._db.value("SELECT libraries FROM command_records WHERE run_id = ?", run_id)
        return dict(from_json(text or "{}"))
