"""What is on the Hub, and what the service is to put there once a run is over. Both outlive a restart."""

from dataclasses import replace
from typing import NamedTuple

from raytrain.store.columns import from_json, to_json
from raytrain.store.results.history import History
from raytrain.types.runs import HubRepo, HubRequest
from raytrain.utils.sqlite import Database


class Publication(NamedTuple):
    """An order: one try at a request that the service uploads."""

    run: str
    id: str  # of its request
    owner: str
    tries: int


class Publications:
    def __init__(self, db: Database, history: History) -> None:
        self._db = db
        self._history = history

    def ask(self, run_id: str, request: HubRequest) -> str | None:
        """It takes the place of the run's last request. Returns the id of the order that this calls off."""
        with self._db.transaction():
            replaced = self._order_of(run_id)
            self._db.write("DELETE FROM publications WHERE run_id = ?", run_id)
            sql = "UPDATE runs SET hub_request = ?, publishing = NULL WHERE id = ?"
            self._db.write(sql, to_json(request), run_id)
            self._history.add_event(run_id, "publish", f"asked for {_described(request)}")
        return replaced

    def add(self, run_id: str, request: HubRequest) -> str | None:
        """As `ask`, and the service is to upload it."""
        with self._db.transaction():
            replaced = self.ask(run_id, request)
            values = run_id, request.repo, request.private, request.gguf, request.id
            self._db.write("INSERT INTO publications VALUES (?, ?, ?, 0, 0, ?, ?)", *values)
            self._say(run_id, f"to be published as {_described(request)}")
        return replaced

    def last_request(self, run_id: str) -> HubRequest | None:
        text = self._db.value("SELECT hub_request FROM runs WHERE id = ?", run_id)
        return from_json(text, type=HubRequest) if text else None

    def due(self, now: float) -> list[Publication]:
        """That of a failed or cancelled run waits for a retry."""
        rows = self._db.rows(
            "SELECT run_id, publications.id, owner, tries "
            "FROM publications JOIN runs ON runs.id = run_id "
            "WHERE publications.not_before <= ? AND state IN ('succeeded', 'stopped')",
            now,
        )
        return [Publication(*row) for row in rows]

    def stands(self, order: Publication) -> bool:
        """Not once a later order or a later try has taken its place."""
        sql = "SELECT 1 FROM publications WHERE run_id = ? AND id = ? AND tries = ?"
        return bool(self._db.value(sql, order.run, order.id, order.tries))

    def put_off(self, order: Publication, until: float, trouble: str) -> None:
        with self._db.transaction():
            if self.stands(order):
                sql = "UPDATE publications SET tries = tries + 1, not_before = ? WHERE run_id = ?"
                self._db.write(sql, until, order.run)
                self._say(order.run, f"trying again after: {trouble}")

    def give_up(self, order: Publication, trouble: str) -> None:
        with self._db.transaction():
            if self.stands(order):
                event = f"failed, and `raytrain publish` tries again: {trouble}"
                self._end(order.run, f"failed: {trouble}", event)

    def note_visibility(self, run_id: str, url: str, private: bool) -> None:
        """It holds for each of the owner's runs with files there. Nobody's word changes another's run."""
        with self._db.transaction():
            for row in self._db.rows(
                "SELECT id FROM runs WHERE owner = (SELECT owner FROM runs WHERE id = ?) "
                "AND instr(hub_repos, ?)",
                run_id,
                to_json(url),
            ):
                repo = self._repos(row["id"])[url]
                if repo.private != private:
                    repo = replace(repo, private=private)
                    self._keep(row["id"], repo, f"{url} is now {repo.visibility}")

    def note_sending(self, run_id: str, url: str, private: bool) -> None:
        """Before a commit, so that the repository is named even if the Hub's answer is lost."""
        with self._db.transaction():
            if url not in self._repos(run_id):
                self._keep(run_id, HubRepo(url, private, is_confirmed=False), f"sending files to {url}")

    def note_files(self, run_id: str, repo: HubRepo) -> None:
        """The repository stays named, whatever becomes of the request."""
        with self._db.transaction():
            if self._repos(run_id).get(repo.url) != repo:
                self._keep(run_id, repo, f"{repo.url} has the model ({repo.visibility})")
            if repo.private is not None:
                self.note_visibility(run_id, repo.url, repo.private)
            sql = "UPDATE runs SET hub_step = ? WHERE id = ? AND hub_url = ?"
            self._db.write(sql, repo.step, run_id, repo.url)

    def note_published(self, run_id: str, repo: HubRepo, request_id: str | None = None) -> None:
        """Only the last request moves the run's link. A report without a request counts as the last."""
        with self._db.transaction():
            self.note_files(run_id, repo)
            last = self.last_request(run_id)
            if request_id is None or (last and last.id == request_id):
                self._db.write(
                    "UPDATE runs SET hub_url = ?, hub_step = ? WHERE id = ?", repo.url, repo.step, run_id
                )
                self._end(run_id, None, f"done: {repo.url}")

    def _repos(self, run_id: str) -> dict[str, HubRepo]:
        text = self._db.value("SELECT hub_repos FROM runs WHERE id = ?", run_id)
        return {repo.url: repo for repo in from_json(text or "[]", type=list[HubRepo])}

    def _keep(self, run_id: str, repo: HubRepo, event: str) -> None:
        repos = self._repos(run_id) | {repo.url: repo}
        if self._db.write("UPDATE runs SET hub_repos = ? WHERE id = ?", to_json([*repos.values()]), run_id):
            self._history.add_event(run_id, "publish", event)

    def is_open(self, order: Publication) -> bool:
        return self._order_of(order.run) == order.id

    def _order_of(self, run_id: str) -> str | None:
        order: str | None = self._db.value("SELECT id FROM publications WHERE run_id = ?", run_id)
        return order

    def _end(self, run_id: str, state: str | None, event: str) -> None:
        with self._db.transaction():
            self._db.write("DELETE FROM publications WHERE run_id = ?", run_id)
            if self._say(run_id, state):
                self._history.add_event(run_id, "publish", event)

    def _say(self, run_id: str, state: str | None) -> int:
        return self._db.write("UPDATE runs SET publishing = ? WHERE id = ?", state, run_id)


def _described(request: HubRequest) -> str:
    return f"{request.repo}, in {'private' if request.private else 'public'}"
