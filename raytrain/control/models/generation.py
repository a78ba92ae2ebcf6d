"""Generates text from a model for the API, in an inference process that ends once it is idle.

Requests and replies are lines of JSON on the process's pipes. An empty line stops the current answer.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
import psutil

from raytrain.control.accounts.quotas import access_policy_for, require_trust_for_own_model
from raytrain.control.models import folders
from raytrain.control.models.evaluations import steps_of
from raytrain.data.sources.listing import check_local_files
from raytrain.errors import BadInput, Forbidden, NotFound, RaytrainError, ServiceUnreachable
from raytrain.home import Home
from raytrain.spec.sections.evaluation import subject_of
from raytrain.store import Store
from raytrain.types.inference import MAX_SECONDS, InferenceRequest, Origin, Question, Reply
from raytrain.types.scores import PinnedModel
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt
from raytrain.utils.files import wait_until_readable
from raytrain.utils.scratch import scratch_folder

MAX_PARAMETERS = 1_200_000_000  # of all loaded models together
MAX_LOADED = 2  # models
MAX_WAITING = 8  # requests
IDLE_SECONDS = 300.0
LOAD_SECONDS = 90.0
TURN_SECONDS = 100.0  # that a request waits for the ones before it
SPARE_SECONDS = 15.0  # A process that overruns its own time limit by this much is killed.


class ChosenModel(NamedTuple):
    pinned: PinnedModel
    origin: Origin | None = None  # unless it is a run's

    @property
    def title(self) -> str:
        return self.pinned.name if self.origin else f"{self.pinned.name}@{self.pinned.step}"


class InferenceProcess:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._lock = threading.Lock()  # The process answers one request at a time.
        self._waiting_places = threading.Semaphore(MAX_WAITING)
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._loaded: dict[str, int] = {}  # each model's parameters by its digest, least recently used first
        self._own_model: str | None = None  # the digest of a model with code that the process has run
        self._folders = ExitStack()
        self._idle_timer: threading.Timer | None = None

    def model(self, name: str, caller: Caller) -> ChosenModel:
        """Resolves `RUN`, `RUN@STEP`, `RUN@best`, a folder or a Hub id to a model that the caller may use."""
        reference, wanted = _parse_model_name(name)
        run_id = self._run_named(reference, caller)
        chosen = self._of_a_run(run_id, wanted, caller) if run_id else self._of_an_origin(name, caller)
        if chosen.pinned.parameters > MAX_PARAMETERS:
            raise BadInput(f"the service talks with models of up to {fmt.count(MAX_PARAMETERS)} parameters")
        return chosen

    def _run_named(self, reference: str, caller: Caller) -> str | None:
        """None for a folder or a Hub id."""
        try:
            return self._store.runs.resolve(reference, caller.name)
        except NotFound:
            if "/" not in reference:
                raise
            return None

    def _of_an_origin(self, name: str, caller: Caller) -> ChosenModel:
        """By the rules of an evaluation."""
        check_local_files(subject_of(name), access_policy_for(self._home, self._store, caller))
        pinned, source = folders.fetch_origin(name)
        any_family = caller.is_admin or not name.startswith("/")
        # A member is not to be answered by what only an admin may load.
        pinned = msgspec.structs.replace(pinned, digest=f"{pinned.digest}-{any_family}")
        return ChosenModel(pinned, Origin(name, str(source), pinned.parameters, any_family))

    def _of_a_run(self, run_id: str, wanted: str | list[int], caller: Caller) -> ChosenModel:
        run = self._store.views.get(run_id)
        if not caller.owns(run.owner):
            raise Forbidden(f"run {run.id} belongs to {run.owner}: only they and admins may use its model")
        (step,) = steps_of(self._home, self._store, run.id, wanted)
        model = folders.identity_of(self._home, self._store, run.id, step)
        if model.code:
            require_trust_for_own_model(self._store, caller)
        return ChosenModel(model)

    def ask(self, model: ChosenModel, question: Question, on_reply: Callable[[Reply], bool]) -> None:
        """`on_reply` gets each part of the answer, and returns False to stop it. It must not block."""
        self._acquire_lock()
        try:
            if self._idle_timer:
                self._idle_timer.cancel()
            is_listening = True
            for reply in self._replies(model, question):
                if not is_listening:
                    continue  # The rest is still read, so that the next request does not get it.
                if reply.refusal:
                    raise BadInput(reply.refusal)
                is_listening = on_reply(reply)
                if not is_listening and not reply.ending:
                    self._send(b"")
        finally:
            self._idle_timer = threading.Timer(IDLE_SECONDS, self._end_if_idle)
            self._idle_timer.daemon = True
            self._idle_timer.start()
            self._lock.release()

    def end(self) -> None:
        process = self._process
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
        self._process = None
        self._unread = b""
        self._loaded = {}
        self._folders.close()

    def _acquire_lock(self) -> None:
        if self._waiting_places.acquire(blocking=False):
            has_lock = self._lock.acquire(timeout=TURN_SECONDS)
            self._waiting_places.release()
            if has_lock:
                return
        raise ServiceUnreachable("the service is busy with other prompts; try again in a moment")

    def _replies(self, model: ChosenModel, question: Question) -> Iterator[Reply]:
        """Yields the parts of the answer. The last one has an ending or a refusal."""
        acknowledgement = self._send_request(model, question)
        if acknowledgement.refusal:
            yield acknowledgement
            return
        self._loaded[model.pinned.digest] = model.pinned.parameters
        deadline = time.monotonic() + MAX_SECONDS + SPARE_SECONDS
        while True:
            reply = self._read(deadline)
            yield reply
            if reply.ending or reply.refusal:
                return

    def _send_request(self, chosen: ChosenModel, question: Question) -> Reply:
        """Returns the process's first reply, which comes once it has loaded the model."""
        model = chosen.pinned
        # Own code can change its whole process, so its model shares that with no other.
        own_model = model.digest if model.code else None
        if self._process and (self._process.poll() is not None or own_model != self._own_model):
            self.end()
        self._own_model = own_model
        with ExitStack() as stack:
            needs_loading = self._loaded.pop(model.digest, None) is None
            # Own code may import a module at any time, so its folder lasts as long as the process.
            owner = self._folders if model.code and needs_loading else stack
            folder = owner.enter_context(scratch_folder(self._home.scratch))
            if needs_loading:
                self._make_room(model.parameters)
            if needs_loading and not chosen.origin:
                folders.link_run(self._home, self._store, model.name, model.step or 0, folder)
            request = InferenceRequest(
                model=model.digest,
                folder=str(folder) if needs_loading else None,
                keep=list(self._loaded),
                question=question,
                has_code=bool(model.code),
                origin=chosen.origin,
            )
            self._send(msgspec.json.encode(request))
            return self._read(time.monotonic() + LOAD_SECONDS)

    def _make_room(self, parameters: int) -> None:
        """Evicts the least recently used models until a new one fits. A parameter takes 4 bytes."""
        free_bytes = psutil.virtual_memory().available
        while len(self._loaded) >= MAX_LOADED or parameters + sum(self._loaded.values()) > MAX_PARAMETERS:
            oldest = next(iter(self._loaded))
            free_bytes += 4 * self._loaded.pop(oldest)
        if 4 * parameters > free_bytes / 2:
            raise ServiceUnreachable(
                f"the model takes {fmt.size(4 * parameters)}, over half of the service's free memory; "
                "`raytrain sample` runs it on your own machine"
            )

    def _send(self, line: bytes) -> None:
        if not self._process:
            self._process = _start_process()
        assert self._process.stdin
        with suppress(BrokenPipeError):  # The next read reports that the process died.
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def _read(self, deadline: float) -> Reply:
        assert self._process and self._process.stdout
        stdout = self._process.stdout
        while b"\n" not in self._unread:
            readable = wait_until_readable(stdout, max(0, deadline - time.monotonic()))
            if not readable:
                self.end()
                raise RaytrainError("the model's process took too long, and was ended")
            received = os.read(stdout.fileno(), 2**16)
            if not received:
                self.end()
                raise RaytrainError("the model's process died")
            self._unread += received
        line, _, self._unread = self._unread.partition(b"\n")
        return msgspec.json.decode(line, type=Reply)

    def _end_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            self.end()
            self._lock.release()


def _parse_model_name(name: str) -> tuple[str, str | list[int]]:
    """Returns the run, and the step as `steps_of` takes it. An @ may also be a part of a run's name."""
    reference, _, at = name.rpartition("@")
    if reference and at == "best":
        return reference, "best"
    if reference and at.isascii() and at.isdecimal() and len(at) < 19:
        return reference, [int(at)]
    return name, "newest"


def _start_process() -> subprocess.Popen[bytes]:
    settings = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "raytrain.training.inference.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
    )
