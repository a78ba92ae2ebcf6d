"""The service's uploads to the Hub, for the page's button and a spec's `publish`. They never fail a run."""

import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from raytrain.control.models.exports import open_publication, published_code
from raytrain.control.upkeep.health import seconds_to_send
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.store import Store
from raytrain.store.publications import Publication
from raytrain.types.runs import HubRepo, HubRequest, Quantization
from raytrain.utils import hub
from raytrain.utils.backoff import RetrySchedule
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

RETRY_SECONDS = RetrySchedule(5, 60, 600)
MAX_AT_ONCE = 8
MAX_FOR_AN_OWNER = 2


def request_publication(
    home: Home,
    store: Store,
    run_id: str,
    repo: str,
    private: bool,
    token: str,
    gguf: Quantization | None = None,
    include: Sequence[str] | None = None,
) -> None:
    """Has the service publish the run once it is over. This replaces any earlier request."""
    request = HubRequest(secrets.token_hex(4), repo, private, gguf, list(include or ()))
    published_code(home, store, run_id, request.include)  # This refuses now what the upload would refuse.
    home.keep_secret(home.hub_token(run_id, request.id), token)
    replaced = store.publications.add(run_id, request)
    if replaced is not None:
        home.hub_token(run_id, replaced).unlink(missing_ok=True)


def publish_as_specified(home: Home, store: Store, run_id: str, spec: Spec, token: str) -> None:
    wanted = spec.publish
    if wanted:
        request_publication(
            home, store, run_id, wanted.repo, wanted.private, token, wanted.gguf, wanted.include
        )


def note_request(home: Home, store: Store, run_id: str, request: HubRequest) -> None:
    """Records that a client uploads the model itself. This cancels any upload by the service."""
    replaced = store.publications.ask(run_id, request)
    if replaced is not None:
        home.hub_token(run_id, replaced).unlink(missing_ok=True)


class _UploadTracker(hub.Tracker):
    """Records an upload's progress in the store, and tells the upload whether it is still wanted."""

    def __init__(self, store: Store, publication: Publication, step: int) -> None:
        self._publications = store.publications
        self._publication = publication
        self._step = step
        self.repo: HubRepo | None = None  # It is set once the Hub has the commit.

    def is_wanted(self) -> bool:
        return self._publications.stands(self._publication)

    def last_wish(self) -> hub.HubTarget | None:
        request = self._publications.last_request(self._publication.run)
        return hub.HubTarget(request.repo, request.private) if request else None

    def saw(self, url: str, private: bool) -> None:
        self._publications.note_visibility(self._publication.run, url, private)

    def sending(self, url: str, private: bool) -> None:
        self._publications.note_sending(self._publication.run, url, private)

    def sent(self, url: str, private: bool) -> None:
        self.repo = HubRepo(url, private, self._step)
        self._publications.note_files(self._publication.run, self.repo)


class _Upload(NamedTuple):
    thread: threading.Thread
    deadline: float


class Publisher:
    """Each upload has a thread, so one that hangs holds up only the other uploads of its owner."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._publications = store.publications
        self._uploads: dict[Publication, _Upload] = {}

    def advance(self) -> None:
        self._reap_uploads()
        for publication in self._publications.due(time.time()):
            if self._may_start(publication):
                self._start(publication)

    def _reap_uploads(self) -> None:
        """Forgets the uploads that have ended or been replaced. One that hangs counts as a failed try."""
        for publication, upload in list(self._uploads.items()):
            if upload.thread.is_alive() and time.monotonic() > upload.deadline:
                self._note_failure(publication, RaytrainError("the upload hung"))
            if not (upload.thread.is_alive() and self._publications.stands(publication)):
                del self._uploads[publication]

    def _may_start(self, publication: Publication) -> bool:
        if publication in self._uploads or len(self._uploads) >= MAX_AT_ONCE:
            return False
        return sum(other.owner == publication.owner for other in self._uploads) < MAX_FOR_AN_OWNER

    def _start(self, publication: Publication) -> None:
        run = self._store.views.get(publication.run)
        bytes_per_parameter = 6 if run.hub_request and run.hub_request.gguf else 4
        thread = threading.Thread(target=self._publish, args=[publication], daemon=True)
        thread.start()
        deadline = time.monotonic() + seconds_to_send(bytes_per_parameter * run.parameters)
        self._uploads[publication] = _Upload(thread, deadline)

    def _publish(self, publication: Publication) -> None:
        try:
            request = self._publications.last_request(publication.run)
            # An earlier thread may have finished this publication since it was found due.
            if request and self._publications.stands(publication):
                repo = self._upload(publication, request)
                self._publications.note_published(publication.run, repo, publication.id)
                self._token_file(publication).unlink(missing_ok=True)
        except Exception as error:
            self._note_failure(publication, error)

    def _note_failure(self, publication: Publication, error: Exception) -> None:
        delay = RETRY_SECONDS.next_delay(publication.tries)
        if delay is None or isinstance(error, BadInput | hub.HubRefusal):
            self._publications.give_up(publication, str(error))
        else:
            self._publications.put_off(publication, time.time() + delay, str(error))
        if not self._publications.is_open(publication):
            self._token_file(publication).unlink(missing_ok=True)

    def _upload(self, publication: Publication, request: HubRequest) -> HubRepo:
        token_file = self._token_file(publication)
        if not token_file.exists():
            raise BadInput("the service no longer has the Hub token, which is never archived")
        token = token_file.read_text()
        code = published_code(self._home, self._store, publication.run, request.include)
        if code.left_out and not publication.tries:
            note = f"no factory imports {some_of(code.left_out)}: left out, unless `--include` names them"
            self._store.history.add_event(publication.run, "publish", note)
        export = open_publication(self._home, self._store, publication.run, request.gguf, request.include)
        tracker = _UploadTracker(self._store, publication, export.step)
        with scratch_folder(self._home.scratch) as scratch:
            for name, source in export.files.items():
                with source, Path(scratch, name).open("wb") as target:
                    shutil.copyfileobj(source, target)
            hub.upload(Path(scratch), request.repo, token, private=request.private, tracker=tracker)
        assert tracker.repo
        return tracker.repo

    def _token_file(self, publication: Publication) -> Path:
        return self._home.hub_token(publication.run, publication.id)
