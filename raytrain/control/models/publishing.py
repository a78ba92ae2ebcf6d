"""Publishing by the service, for the page's button and for a spec's `publish`. It never fails a run."""

import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from raytrain.control.models.exports import open_publication, published_code
from raytrain.control.upkeep.health import seconds_to_send
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.publications import Publication
from raytrain.types.runs import HubRepo, HubRequest, Quantization
from raytrain.utils import hub
from raytrain.utils.backoff import RetrySchedule
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

RETRY_SECONDS = RetrySchedule(5, 60, 600)
MAX_AT_ONCE, MAX_FOR_AN_OWNER = 8, 2


def order_publication(
    home: Home,
    store: Store,
    run_id: str,
    repo: str,
    private: bool,
    token: str,
    gguf: Quantization | None = None,
    include: Sequence[str] | None = None,
) -> None:
    request = HubRequest(secrets.token_hex(4), repo, private, gguf, list(include or ()))
    published_code(home, store, run_id, request.include)  # it refuses now what it would refuse then
    home.keep_secret(home.hub_token(run_id, request.id), token)
    if (replaced := store.publications.add(run_id, request)) is not None:
        home.hub_token(run_id, replaced).unlink(missing_ok=True)


def note_request(home: Home, store: Store, run_id: str, request: HubRequest) -> None:
    """Of a client that uploads the model itself. It calls off what the service was to upload."""
    if (replaced := store.publications.ask(run_id, request)) is not None:
        home.hub_token(run_id, replaced).unlink(missing_ok=True)


class _OrderTracker(hub.Tracker):
    def __init__(self, store: Store, order: Publication, step: int) -> None:
        self._orders = store.publications
        self._order = order
        self._step = step
        self.repo: HubRepo | None = None  # once the Hub has the commit

    def is_wanted(self) -> bool:
        return self._orders.stands(self._order)

    def last_wish(self) -> hub.HubTarget | None:
        request = self._orders.last_request(self._order.run)
        return hub.HubTarget(request.repo, request.private) if request else None

    def saw(self, url: str, private: bool) -> None:
        self._orders.note_visibility(self._order.run, url, private)

    def sending(self, url: str, private: bool) -> None:
        self._orders.note_sending(self._order.run, url, private)

    def sent(self, url: str, private: bool) -> None:
        self.repo = HubRepo(url, private, self._step)
        self._orders.note_files(self._order.run, self.repo)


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
            run = self._store.views.get(order.run)
            size = (6 if run.hub_request and run.hub_request.gguf else 4) * run.parameters
            (thread := threading.Thread(target=self._publish, args=[order], daemon=True)).start()
            self._under_way[order] = thread, time.monotonic() + seconds_to_send(size)

    def _publish(self, order: Publication) -> None:
        try:
            request = self._orders.last_request(order.run)
            if request and self._orders.stands(order):  # its last thread may have ended it since
                self._orders.note_published(order.run, self._upload(order, request), order.id)
                self._home.hub_token(order.run, order.id).unlink(missing_ok=True)
        except Exception as error:
            self._note_failure(order, error)

    def _note_failure(self, order: Publication, error: Exception) -> None:
        delay = RETRY_SECONDS.next_delay(order.tries)
        if delay is not None and not isinstance(error, BadInput | hub.HubRefusal):
            self._orders.put_off(order, time.time() + delay, str(error))
        else:
            self._orders.give_up(order, str(error))
        if not self._orders.is_open(order):
            self._home.hub_token(order.run, order.id).unlink(missing_ok=True)

    def _upload(self, order: Publication, request: HubRequest) -> HubRepo:
        if not (token_file := self._home.hub_token(order.run, order.id)).exists():
            raise BadInput("the service no longer has the Hub token, which is never archived")
        token = token_file.read_text()
        code = published_code(self._home, self._store, order.run, request.include)
        if code.left_out and not order.tries:
            note = f"no factory imports {some_of(code.left_out)}: left out, unless `--include` names them"
            self._store.history.add_event(order.run, "publish", note)
        export = open_publication(self._home, self._store, order.run, request.gguf, request.include)
        tracker = _OrderTracker(self._store, order, export.step)
        with scratch_folder(self._home.scratch) as scratch:
            for name, source in export.files.items():
                with source, Path(scratch, name).open("wb") as target:
                    shutil.copyfileobj(source, target)
            hub.upload(Path(scratch), request.repo, token, private=request.private, tracker=tracker)
        assert tracker.repo
        return tracker.repo
