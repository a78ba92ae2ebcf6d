"""Text from a run's model, for the API. A process of its own makes it, and ends once it is idle."""

import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
import psutil

from raytrain.control.models import folders
from raytrain.control.models.evaluations import steps_of
from raytrain.errors import BadInput, Forbidden, RaytrainError, ServiceUnreachable
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.inference import MAX_SECONDS, InferenceRequest, Question, Reply
from raytrain.types.scores import PinnedModel
from raytrain.types.users import Caller
from raytrain.utils import formatting as fmt
from raytrain.utils.scratch import scratch_folder

MAX_PARAMETERS = 1_200_000_000  # of all that are loaded
MAX_LOADED, MAX_WAITING = 2, 8
IDLE_SECONDS, LOAD_SECONDS, TURN_SECONDS = 300.0, 90.0, 100.0
SPARE_SECONDS = 15.0  # after which a process that has not kept its own time limit is killed


class InferenceProcess:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._turn, self._line = threading.Lock(), threading.Semaphore(MAX_WAITING)
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._loaded: dict[str, int] = {}  # the parameters of each, the longest unused first
        self._timer: threading.Timer | None = None

    def model(self, name: str, caller: Caller) -> PinnedModel:
        """From `RUN`, `RUN@STEP` or `RUN@best`."""
        reference, _, at = name.rpartition("@")
        is_step = at.isascii() and at.isdecimal() and len(at) < 19
        if not (reference and (is_step or at == "best")):
            reference, at, is_step = name, "newest", False
        run = self._store.views.get(self._store.runs.resolve(reference, caller.name))
        if not caller.owns(run.owner):
            raise Forbidden(f"run {run.id} belongs to {run.owner}: only they and admins may use its model")
        (step,) = steps_of(self._home, self._store, run.id, [int(at)] if is_step else at)
        model = folders.identity_of(self._home, self._store, run.id, step)
        if model.code:
            raise BadInput(f"run {run.id} has a model of its own code, which only `raytrain sample` runs")
        if model.parameters > MAX_PARAMETERS:
            raise BadInput(f"the service talks with models of up to {fmt.count(MAX_PARAMETERS)} parameters")
        return model

    def ask(self, model: PinnedModel, question: Question, hear: Callable[[Reply], bool]) -> None:
        """`hear` gets each part, and answers False once nobody listens. It must not block."""
        has_a_place = self._line.acquire(blocking=False)
        has_the_turn = has_a_place and self._turn.acquire(timeout=TURN_SECONDS)
        if has_a_place:
            self._line.release()
        if not has_the_turn:
            raise ServiceUnreachable("the service is busy with other prompts; try again in a moment")
        try:
            if self._timer:
                self._timer.cancel()
            is_heard = True
            for reply in self._replies(model, question):
                if reply.refusal and is_heard:
                    raise BadInput(reply.refusal)
                if is_heard and not (is_heard := hear(reply)) and not reply.ending:
                    self._send(b"")
        finally:
            self._timer = threading.Timer(IDLE_SECONDS, self._end_if_idle)
            self._timer.daemon = True
            self._timer.start()
            self._turn.release()

    def _replies(self, model: PinnedModel, question: Question) -> Iterator[Reply]:
        if self._process and self._process.poll() is not None:
            self.end()
        with scratch_folder(self._home.scratch) as folder:
            if is_new := self._loaded.pop(model.digest, None) is None:
                self._make_room(model.parameters)
                folders.link_run(self._home, self._store, model.name, model.step or 0, folder)
            errand = InferenceRequest(
                model.digest, str(folder) if is_new else None, list(self._loaded), question
            )
            self._send(msgspec.json.encode(errand))
            reply = self._read(time.monotonic() + LOAD_SECONDS)
        if not reply.refusal:
            self._loaded[model.digest], deadline = (
                model.parameters,
                time.monotonic() + MAX_SECONDS + SPARE_SECONDS,
            )
            while not ((reply := self._read(deadline)).ending or reply.refusal):
                yield reply
        yield reply

    def _make_room(self, parameters: int) -> None:
        free = psutil.virtual_memory().available
        while len(self._loaded) >= MAX_LOADED or parameters + sum(self._loaded.values()) > MAX_PARAMETERS:
            free += 4 * self._loaded.pop(next(iter(self._loaded)))
        if 4 * parameters > free / 2:
            raise ServiceUnreachable(
                f"the model takes {fmt.size(4 * parameters)}, over half of the service's free memory; "
                "`raytrain sample` runs it on your own machine"
            )

    def _send(self, line: bytes) -> None:
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "raytrain.training.inference.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"},
        )
        assert self._process.stdin
        with suppress(BrokenPipeError):  # reading then says so
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def _read(self, deadline: float) -> Reply:
        assert self._process and self._process.stdout
        while b"\n" not in self._unread:
            is_ready = select.select([self._process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            if not (more := is_ready and os.read(self._process.stdout.fileno(), 2**16)):
                self.end()
                raise RaytrainError(
                    f"the model's process {'died' if is_ready else 'took too long, and was ended'}"
                )
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return msgspec.json.decode(line, type=Reply)

    def _end_if_idle(self) -> None:
        if self._turn.acquire(blocking=False):
            self.end()
            self._turn.release()

    def end(self) -> None:
        if process := self._process:
            with suppress(BrokenPipeError), process:
                process.kill()
        self._process, self._unread, self._loaded = None, b"", {}
