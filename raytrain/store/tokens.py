"""What the token cache is asked for: by runs, and by `raytrain cache build`."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.errors import NotFound
from raytrain.store.columns import from_json, to_json
from raytrain.types.runs import TRAINING
from raytrain.types.status import CacheBuild
from raytrain.utils.sqlite import Database

NeedRow = tuple[str, str, int, int]  # key, recipe id, tokens, shards
_PINNED_SECTIONS = ("data", "model", "train", "optimizer", "schedule")  # of a spec, which pinning may change


@dataclass(frozen=True)
class PrepareRequest:
    """A run or a cache build that waits for tokens."""

    id: str
    is_run: bool
    whole: bool  # the sources to their ends, however little the spec trains on
    step: int
    since: float
    member: str | None  # whose limits hold for what it reads
    kind: str = TRAINING


class TokenOrders:
    def __init__(self, db: Database) -> None:
        self._db = db

    def open_requests(self) -> list[PrepareRequest]:
        rows = self._db.rows(
            "SELECT id, 1, 0, step, queued_at, iif(confined, owner, NULL), kind "
            "FROM runs WHERE state = 'preparing' AND NOT is_blocked AND (awaits IS NULL OR data IS NULL) "
            "UNION ALL SELECT id, 0, whole, 0, 0, member, '' "
            "FROM cache_builds WHERE state = 'building' ORDER BY 5"
        )
        return [PrepareRequest(row[0], bool(row[1]), bool(row[2]), *row[3:]) for row in rows]

    def is_open(self, order: PrepareRequest) -> bool:
        """False also if the run has left `preparing` and come back, perhaps changed, since."""
        if order.is_run:
            sql = (
                "SELECT 1 FROM runs WHERE id = ? AND state = 'preparing' AND NOT is_blocked AND queued_at = ?"
            )
            return bool(self._db.value(sql, order.id, order.since))
        return bool(
            self._db.value("SELECT 1 FROM cache_builds WHERE id = ? AND state = 'building'", order.id)
        )

    def spec_and_plan(self, order: PrepareRequest) -> tuple[Any, str | None]:
        spec, plan = self._db.rows(f"SELECT spec, data FROM {_table(order)} WHERE id = ?", order.id)[0]
        return from_json(spec), plan

    def pin(
        self,
        order: PrepareRequest,
        spec: Mapping[str, Any],
        plan: object,
        recipes: Mapping[str, object],
        needs: Sequence[NeedRow],
    ) -> None:
        # A fine-tune's length is settled now. Its other keys may have changed since its spec was read.
        train = {key: spec["train"].get(key) for key in ("seq_len", "batch_size", "steps", "tokens")}
        settled: dict[str, Any] = {"train": train, "schedule": {"warmup": spec["schedule"].get("warmup")}}
        settled["distill"] = spec.get("distill")
        with self._db.transaction():
            self._db.write(
                f"UPDATE {_table(order)} SET data = ?, "
                "spec = json_patch(json_set(spec, '$.data', json(?), '$.model', json(?)), ?) WHERE id = ?",
                to_json(plan),
                to_json(spec["data"]),
                to_json(spec["model"]),
                to_json(settled),
                order.id,
            )
            self._db.write_many(
                "INSERT OR IGNORE INTO recipes (id, recipe) VALUES (?, ?)",
                [(name, to_json(r)) for name, r in recipes.items()],
            )
            self._db.write_many(
                "INSERT INTO token_needs VALUES (?, ?, ?, ?, ?, 1)", [(order.id, *n) for n in needs]
            )

    def recipe_text(self, recipe_id: str) -> str | None:
        text: str | None = self._db.value("SELECT recipe FROM recipes WHERE id = ?", recipe_id)
        return text

    def set_counts(self, recipe_ids: Iterable[str], counts: Mapping[str, int], *, is_whole: bool) -> None:
        """An entry that is built anew, after its eviction, does not replace the counts of more documents."""
        with self._db.transaction(durable=False):
            self._db.write_many(
                "UPDATE recipes SET counts = ?1, is_counted_whole = ?2 "
                "WHERE id = ?3 AND NOT is_counted_whole "
                "AND coalesce(json_extract(counts, '$.read'), 0) <= json_extract(?1, '$.read')",
                [(to_json(counts), is_whole, recipe_id) for recipe_id in recipe_ids],
            )

    def counts(self, recipe_id: str) -> tuple[dict[str, int], bool]:
        """Of its documents by their fate, and whether all of them were read."""
        for text, is_whole in self._db.rows(
            "SELECT counts, is_counted_whole FROM recipes WHERE id = ?", recipe_id
        ):
            return from_json(text), bool(is_whole)
        return {}, False

    def unpin(self, run_id: str) -> None:
        """For a run that never started: it will read its sources anew."""
        sections = ", ".join(f"'$.{name}', json_extract(submitted, '$.{name}')" for name in _PINNED_SECTIONS)
        with self._db.transaction():
            self._db.write("DELETE FROM token_needs WHERE needed_by = ?", run_id)
            self._db.write(
                f"UPDATE runs SET data = NULL, spec = json_set(spec, {sections}) WHERE id = ?",
                run_id,
            )

    def needs(self) -> list[NeedRow]:
        """Of all unfinished runs and builds."""
        sql = "SELECT key, recipe, max(tokens), max(shards) FROM token_needs WHERE is_open = 1 GROUP BY 1, 2"
        return [tuple(row) for row in self._db.rows(sql)]

    def runs_needing(self, key: str) -> list[str]:
        sql = "SELECT DISTINCT id FROM token_needs JOIN runs ON needed_by = id WHERE is_open = 1 AND key = ?"
        return [row[0] for row in self._db.rows(sql, key)]

    def recipe(self, recipe_id: str) -> str:
        return str(self._db.value("SELECT recipe FROM recipes WHERE id = ?", recipe_id))

    def add_build(self, spec: Mapping[str, Any], whole: bool, member: str | None) -> str:
        build_id = f"build-{secrets.token_hex(6)}"
        self._db.write(
            "INSERT INTO cache_builds VALUES (?, 'building', NULL, ?, NULL, ?, ?)",
            build_id,
            whole,
            to_json(spec),
            member,
        )
        return build_id

    def build(self, build_id: str, member: str | None = None) -> CacheBuild:
        """With `member`, only if it is theirs."""
        sql = "SELECT id, state, reason FROM cache_builds WHERE id = ? AND member IS coalesce(?, member)"
        for row in self._db.rows(sql, build_id, member):
            keys = self._db.rows("SELECT DISTINCT key FROM token_needs WHERE needed_by = ?", build_id)
            return CacheBuild(row["id"], row["state"], row["reason"], [key[0] for key in keys])
        raise NotFound(f'no cache build has the id "{build_id}"')

    def set_build_reason(self, build_id: str, reason: str) -> None:
        with self._db.transaction(durable=False):
            self._db.write(
                "UPDATE cache_builds SET reason = ? WHERE id = ? AND state = 'building'", reason, build_id
            )

    def end_build(self, build_id: str, failure: str | None) -> None:
        state = "failed" if failure else "ready"
        self._db.write("UPDATE cache_builds SET state = ?, reason = ? WHERE id = ?", state, failure, build_id)

    def abandon_builds_of(self, key: str) -> None:
        self._db.write(
            "UPDATE cache_builds SET state = 'failed', reason = 'its cache entry was removed' "
            "WHERE state = 'building' AND id IN (SELECT needed_by FROM token_needs WHERE key = ?)",
            key,
        )


def _table(order: PrepareRequest) -> str:
    return "runs" if order.is_run else "cache_builds"
