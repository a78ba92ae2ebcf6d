"""Finds runs by their labels, their settings and their results. Every key and value is a bound parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from raytrain.metrics import is_of_a_source
from raytrain.store.columns import SECONDS, from_json, to_json
from raytrain.store.results.curves import LAST_VALUE
from raytrain.store.views import SEEN_NAME, RunViews
from raytrain.types.searches import Found, FoundRun
from raytrain.utils.sqlite import Database

_PLAIN = "id name owner state kind priority project note sweep parent parameters step attempts"
_RESULTS = "loss val_loss test_loss tokens_per_second created_at started_at finished_at"
COLUMNS = {name: f"runs.{name}" for name in f"{_PLAIN} {_RESULTS}".split()} | {
    "tokens": "step * tokens_per_step",
    "flops": "step * flops_per_step",
    "seconds": SECONDS,
    "tags": "tags",
}
OPERATORS = ("!=", "<=", ">=", "=", "<", ">")
_METRIC = (
    "CASE WHEN EXISTS (SELECT 1 FROM metric_names WHERE run_id = runs.id AND metric_names.name = ?) "
    f"THEN ({LAST_VALUE.format(run='runs.id')}) END"
)
_SCORE = (
    "(SELECT json_extract(score, ?) FROM scores WHERE run_id = runs.id AND runs.kind = 'training' "
    "AND label = ? ORDER BY number DESC LIMIT 1)"
)


class Veil(NamedTuple):
    """A member searches others' runs as they see them."""

    member: str | None
    seen_spec: Callable[[str, str, Mapping[str, Any]], dict[str, Any]]  # from its owner, its kind and itself
    is_plain: Callable[[str], bool]  # whether the setting with this dotted key looks the same to everybody


class Key(NamedTuple):
    source: Literal["column", "setting", "metric", "score"]
    parts: tuple[str, ...]  # A name, or a setting's JSON path. A score has its name, its path and its label.

    def sql(self, veil: Veil | None) -> tuple[str, tuple[object, ...]]:
        if self.source == "setting":
            return f"json_extract({self.spec(veil)}, ?)", self.parts
        if self.source == "metric":
            return _metric_sql(self.parts[0], veil)
        if self.source == "score":  # A script's own metric may look like a score, as `val/acc` does.
            sql, values = _metric_sql(self.parts[0], veil)
            return f"coalesce({_SCORE}, {sql})", (*self.parts[1:], *values)
        if veil and self.parts == ("name",):
            return SEEN_NAME, (veil.member,)
        return COLUMNS[self.parts[0]], ()

    def spec(self, veil: Veil | None) -> str:
        """What a setting is read from."""
        dotted = self.parts[0].removeprefix("$.").replace("[", ".").replace("]", "")
        return "seen_spec(runs.owner, runs.kind, spec)" if veil and not veil.is_plain(dotted) else "spec"


def _metric_sql(name: str, veil: Veil | None) -> tuple[str, tuple[object, ...]]:
    if veil and is_of_a_source(name):  # Trying names must not reveal that of somebody else's source.
        return f"iif(runs.owner IS ? OR runs.kind != 'training', {_METRIC}, NULL)", (veil.member, name, name)
    return _METRIC, (name, name)


class Condition(NamedTuple):
    key: Key
    operator: str
    value: str | float | None


@dataclass(frozen=True)
class Search:
    conditions: Sequence[Condition] = ()
    states: Sequence[str] = ()
    tags: Sequence[str] = ()
    words: Sequence[str] = ()  # each is in its id, name, owner, project, note or tags
    order: Sequence[tuple[Key, bool]] = ()  # with True for descending


class Searching:
    def __init__(self, db: Database, views: RunViews) -> None:
        self._db = db
        self._views = views

    def find(
        self,
        search: Search,
        columns: dict[str, Key],
        limit: int | None,
        offset: int,
        veil: Veil | None = None,
    ) -> Found:
        """Runs that lack what they are sorted by come last, and equal ones newest first."""
        if veil:
            self._db.define("seen_spec", cache(partial(_seen_spec, veil)))
        clauses = [
            ("1", ()),
            *(_clause(each, veil) for each in search.conditions),
            *_label_clauses(search, veil),
        ]
        orders = []
        for key, is_down in search.order:
            sql, own = key.sql(veil)
            orders.append((f"{sql} {'DESC' * is_down} NULLS LAST", own))
        where = " AND ".join(sql for sql, _ in clauses)
        order = ", ".join([*(sql for sql, _ in orders), "runs.number DESC"])
        values = [value for _, own in (*clauses, *orders) for value in own]
        with self._db.snapshot():
            ids = [
                row[0]
                for row in self._db.rows(f"SELECT id FROM runs WHERE {where} ORDER BY {order}", *values)
            ]
            page = ids[offset:][:limit]
            runs = self._views.by_id(page)
            cells = {name: self._cells(key, page, veil) for name, key in columns.items()}
        rows = [
            FoundRun(**vars(runs[each]), values={name: cells[name][each] for name in columns})
            for each in page
        ]
        return Found(len(ids), rows)

    def _cells(self, key: Key, ids: list[str], veil: Veil | None) -> dict[str, Any]:
        """Through JSON, which keeps a list a list and a flag a flag."""
        is_json = key.source == "setting" or key.parts == ("tags",)
        sql, values = key.sql(veil)
        if key.source == "setting":
            sql = f"json_extract({key.spec(veil)}, ?, '$.name')"
        rows = self._db.rows(
            f"SELECT id, {sql} FROM runs WHERE id IN (SELECT value FROM json_each(?))", *values, to_json(ids)
        )
        return {run: _first(value, key) if is_json else value for run, value in rows}

    def is_logged(self, metric: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM metric_names WHERE name = ? LIMIT 1", metric))

    def metric_names(self) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT DISTINCT name FROM metric_names LIMIT 2000")]

    def labels(self) -> tuple[list[str], list[str], list[str]]:
        """The tags, the projects, and the scores as `LABEL/METRIC`."""
        queries = (
            "SELECT DISTINCT value FROM runs, json_each(tags) WHERE tags != '[]'",
            "SELECT DISTINCT project FROM runs WHERE project IS NOT NULL",
            "SELECT DISTINCT label || '/' || key FROM "
            "(SELECT label, score FROM scores GROUP BY task, label), "
            "json_each(score, '$.metrics')",
        )
        tags, projects, scores = (
            [row[0] for row in self._db.rows(f"{sql} ORDER BY 1 LIMIT 1000")] for sql in queries
        )
        return tags, projects, scores


def _seen_spec(veil: Veil, owner: str, kind: str, spec: str) -> str:
    return to_json(veil.seen_spec(owner, kind, from_json(spec)))


def _first(text: str, key: Key) -> Any:
    """With two paths, `json_extract` gives a list."""
    return from_json(text)[0] if key.source == "setting" else from_json(text)


def _clause(condition: Condition, veil: Veil | None) -> tuple[str, tuple[object, ...]]:
    (sql, values) = condition.key.sql(veil)
    operator = condition.operator
    value = condition.value
    assert operator in OPERATORS
    if operator not in ("=", "!="):  # SQLite would put every text, such as `auto`, above every number
        kinds = "'text'" if isinstance(value, str) else "'integer', 'real'"
        return f"({sql} {operator} ? AND typeof({sql}) IN ({kinds}))", (*values, value, *values)
    test, value = ("GLOB", value.replace("[", "[[]")) if isinstance(value, str) else ("IS", value)
    return f"{'NOT' * (operator == '!=')} coalesce({sql} {test} ?, 0)", (*values, value)


def _label_clauses(search: Search, veil: Veil | None) -> list[tuple[str, tuple[object, ...]]]:
    name, own = Key("column", ("name",)).sql(veil)
    everything = f"printf('%s %s %s %s %s %s', id, {name}, owner, project, note, tags)"
    clauses: list[tuple[str, tuple[object, ...]]] = [
        *((f"instr(casefold({everything}), ?)", (*own, word.casefold())) for word in search.words),
        *(("? IN (SELECT value FROM json_each(tags))", (tag,)) for tag in search.tags),
    ]
    if search.states:
        clauses.append(("state IN (SELECT value FROM json_each(?))", (to_json(search.states),)))
    return clauses
