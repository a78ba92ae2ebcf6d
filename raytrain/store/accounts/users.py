"""Each user's role, weight, limits and past use. A run's owner needs no account, and then has no role."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raytrain.store.columns import UNFINISHED_STATES, from_json, to_json
from raytrain.types.lifecycle import State
from raytrain.types.runs import Slot
from raytrain.types.users import Role, UserPolicy
from raytrain.utils.sqlite import Database


@dataclass(frozen=True)
class Account:
    role: Role | None = None
    policy: UserPolicy = field(default_factory=UserPolicy)
    usage: float = 0.0  # decayed GPU-seconds of ended attempts, as of `usage_at`
    usage_at: float = 0.0
    gpu_seconds: float = 0.0
    cpu_seconds: float = 0.0
    last_overdue_start: float = 0.0
    was_removed: bool = False
    has_joined: bool = False  # they signed themselves up, and so chose their own name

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

    def _select(self, condition: str, *values: object) -> dict[str, Account]:
        return {
            row[0]: Account(row[1] and Role(row[1]), from_json(row[2], type=UserPolicy), *row[3:])
            for row in self._db.rows(f"SELECT * FROM users WHERE {condition} ORDER BY name", *values)
        }

    def accounts(self) -> dict[str, Account]:
        return self._select("1")

    def account(self, name: str) -> Account:
        return self._select("name = ?", name).get(name, Account())

    def unfinished_runs(self) -> dict[tuple[str, str], int]:
        """Counted by owner and state."""
        sql = "SELECT owner, state, count(*) FROM runs GROUP BY 1, 2"
        return {(owner, state): n for owner, state, n in self._db.rows(sql) if not State(state).is_final}

    def kept_bytes(self, name: str) -> dict[str, int | None]:
        """For each of their runs, what its checkpoints will take; None once it can be measured."""
        sql = f"SELECT id, iif(state IN {UNFINISHED_STATES}, kept_bytes, NULL) FROM runs WHERE owner = ?"
        return dict(map(tuple, self._db.rows(sql, name)))

    def _update(self, name: str, assignments: str, *values: object) -> None:
        with self._db.transaction():
            self._db.write("INSERT OR IGNORE INTO users (name) VALUES (?)", name)
            self._db.write(f"UPDATE users SET {assignments} WHERE name = ?", *values, name)

    def set_role(self, name: str, role: Role | None) -> None:
        self._update(name, "role = ?, was_removed = ?", role, role is None)

    def set_joined(self, name: str, has_joined: bool) -> None:
        self._update(name, "has_joined = ?", has_joined)

    def reserved_names(self) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT name FROM reserved_names")}

    def reserve(self, name: str) -> None:
        self._db.write("INSERT OR IGNORE INTO reserved_names VALUES (?)", name)

    def forget(self, name: str) -> None:
        with self._db.transaction():
            self.set_role(name, None)  # the archive hears of a change, and not of a deletion
            self._db.write("DELETE FROM users WHERE name = ?", name)

    def owners(self) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT DISTINCT owner FROM runs")}

    def set_policy(self, name: str, policy: UserPolicy) -> None:
        self._update(name, "policy = ?", to_json(policy))

    def set_use(self, name: str, account: Account) -> None:
        values = account.usage, account.usage_at, account.gpu_seconds, account.cpu_seconds
        self._update(name, "usage = ?, usage_at = ?, gpu_seconds = ?, cpu_seconds = ?", *values)

    def note_overdue_start(self, name: str, at: float) -> None:
        self._update(name, "last_overdue_start = ?", at)
