"""Publishing by the service, for the page's button and for a spec's `publish`. It never fails a run."""

import secrets
import shutil
import threading
import time
from functools import partial
from pathlib import Path

from raytrain.control.exports import open_publication
from raytrain.control.health import seconds_to_send
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.publications import Publication
from raytrain.types.runs import Quantization
from raytrain.utils import hub
from raytrain.utils.scratch import scratch_folder

RETRY_SECONDS = (5, 60, 600)
MAX_AT_ONCE, MAX_FOR_AN_OWNER = 8, 2


def order_publication(
    home: Home,
    store: Store,
    run_id: str,
    repo: str,
    private: bool,
    token: str,
    gguf: Quantization | None = None,
) -> None:
    home.keep_secret(home.hub_token(run_id, order := secrets.token_hex(4)), token)
    if (replaced := store.publications.add(run_id, order, repo, private, gguf)) is not None:
        home.hub_token(run_id, replaced).unlink(missing_ok=True)


class Publisher:
    """Each upload has a thread, so one that hangs holds up only its owner's."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store, self._orders = home, store, store.publications
        self._under_way: dict[Publication, tuple[threading.Thread, float]] = {}  # each with its deadline

    def advance(self) -> None:
        for order, (thread, deadline) in list(self._under_way.items()):
            if thread.is_alive() and time.monotonic() > deadline:
                self._note_failure(order, RaytrainError("the upload hung"))
            if not (thread.is_alive() and self._orders.stands(order)):
                del self._under_way[order]
        for order in self._orders.due(time.time()):
            theirs = sum(each.owner == order.owner for each in self._under_way)
            if order in self._under_way or theirs >= MAX_FOR_AN_OWNER or len(self._under_way) >= MAX_AT_ONCE:
                continue
            size = (6 if order.gguf else 4) * self._store.views.get(order.run).parameters
            (thread := threading.Thread(target=self._publish, args=[order], daemon=True)).start()
            self._under_way[order] = thread, time.monotonic() + seconds_to_send(size)

    def _publish(self, order: Publication) -> None:
        try:
            if self._orders.stands(order):  # its last thread may have ended it since it was listed
                self._orders.note_published(order.run, *self._upload(order), order)
                self._home.hub_token(order.run, order.id).unlink(missing_ok=True)
        except Exception as error:
            self._note_failure(order, error)

    def _note_failure(self, order: Publication, error: Exception) -> None:
        if order.tries < len(RETRY_SECONDS) and not isinstance(error, BadInput | hub.HubRefusal):
            self._orders.put_off(order, time.time() + RETRY_SECONDS[order.tries], str(error))
        else:
            self._orders.give_up(order, str(error))
        if not self._orders.is_open(order):
            self._home.hub_token(order.run, order.id).unlink(missing_ok=True)

    def _upload(self, order: Publication) -> tuple[str, int]:
        """The model's page, and its step."""
        if not (token_file := self._home.hub_token(order.run, order.id)).exists():
            raise BadInput("the service no longer has the Hub token, which is never archived")
        token, export = (
            token_file.read_text(),
            open_publication(self._home, self._store, order.run, order.gguf),
        )
        with scratch_folder(self._home.scratch) as scratch:
            for name, source in export.files.items():
                with source, Path(scratch, name).open("wb") as target:
                    shutil.copyfileobj(source, target)
            is_wanted = partial(self._orders.stands, order)
            return hub.upload(
                Path(scratch), order.repo, token, private=order.private, is_wanted=is_wanted
            ), export.step
