"""Each user's weight, limits and past use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raytrain.database import Database
from raytrain.runs import Slot
from raytrain.status import UserPolicy
from raytrain.store.columns import UNFINISHED_STATES


@dataclass(frozen=True)
class Account:
    policy: UserPolicy = field(default_factory=UserPolicy)
    usage: float = 0.0  # decayed GPU-seconds of ended attempts, as of `usage_at`
    usage_at: float = 0.0
    gpu_seconds: float = 0.0
    cpu_seconds: float = 0.0
    last_overdue_start: float = 0.0

    def plus(self, usage: float, at: float, slots: Sequence[Slot] = (), seconds: float = 0.0) -> "Account":
        """With a new decayed usage, and the time on those slots added to the totals."""
        return replace(
            self,
            usage=usage,
            usage_at=at,
            gpu_seconds=self.gpu_seconds + seconds * sum(slot.share for slot in slots),
            cpu_seconds=self.cpu_seconds + seconds * sum(slot.cpus for slot in slots),
        )


class Users:
    def __init__(self, db: Database) -> None:
        self._db = db

    def accounts(self) -> dict[str, Account]:
        return {
            row[0]: Account(UserPolicy(*row[1:4]), *row[4:]) for row in self._db.rows("SELECT * FROM users")
        }

    def unfinished_runs(self) -> dict[tuple[str, str], int]:
        """Counted by owner and state."""
        sql = f"SELECT owner, state, count(*) FROM runs WHERE state IN {UNFINISHED_STATES} GROUP BY 1, 2"
        return {(row[0], row[1]): row[2] for row in self._db.rows(sql)}

    def _update(self, name: str, assignments: str, *values: object) -> None:
        with self._db.transaction():
            self._db.write("INSERT OR IGNORE INTO users (name) VALUES (?)", name)
            self._db.write(f"UPDATE users SET {assignments} WHERE name = ?", *values, name)

    def set_policy(self, name: str, policy: UserPolicy) -> None:
        self._update(
            name,
            "weight = ?, max_gpus = ?, max_running = ?",
            policy.weight,
            policy.max_gpus,
            policy.max_running,
        )

    def set_use(self, name: str, account: Account) -> None:
        values = account.usage, account.usage_at, account.gpu_seconds, account.cpu_seconds
        self._update(name, "usage = ?, usage_at = ?, gpu_seconds = ?, cpu_seconds = ?", *values)

    def note_overdue_start(self, name: str, at: float) -> None:
        self._update(name, "last_overdue_start = ?", at)
