"""What runs have made."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from raytrain.client.answers import Answer
from raytrain.client.base import Base
from raytrain.client.downloads import unpack_into
from raytrain.client.transport import Connection
from raytrain.errors import BadInput, NotFound, RaytrainError, ServiceUnreachable
from raytrain.types.runs import COMMAND, Checkpoints, HubRequest, PublishedCode, Quantization, Run
from raytrain.utils import hub
from raytrain.utils.formatting import some_of
from raytrain.utils.scratch import scratch_folder

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Run)


class ModelMethods(Base):
    def checkpoints(self, run: str) -> Checkpoints:
        return self._call(Checkpoints, "GET", self._path(run, "checkpoints"))

    def export(
        self,
        run: str,
        folder: str | os.PathLike[str],
        *,
        step: int | Literal["best"] | None = None,
        adapter: bool = False,
        overwrite: bool = False,
        gguf: Quantization | None = None,
    ) -> int:
        """Write a checkpoint, by default the newest, for `transformers` or as GGUF. It returns the step."""
        if not gguf and Path(folder).suffix.lower() == ".gguf":
            raise BadInput(
                f'{folder} would be a folder for transformers: for GGUF, give gguf="f16" and a folder'
            )
        path = self._path(run, "model")
        with self._connection.open("GET", path, step=step, adapter=adapter, gguf=gguf) as response:
            unpack_into(response, Path(folder), overwrite=overwrite)
            return int(response.headers["Raytrain-Step"])

    def sample(
        self,
        run: str,
        prompt: str = "",
        *,
        step: int | Literal["best"] | None = None,
        tokens: int = 100,
        temperature: float = 0.8,
        seed: int | None = None,
    ) -> str:
        """The text with which a run's, a folder's or a Hub id's model goes on. The service generates it."""
        body = {"model": self._model_named(run, step), "prompt": prompt}
        settings = {"max_tokens": tokens, "temperature": temperature, "seed": seed, "stream": True}
        return "".join(Answer(self._connection.open("POST", "/completions", body | settings)))

    def chat(
        self,
        run: str,
        messages: Sequence[Mapping[str, str]],
        *,
        step: int | Literal["best"] | None = None,
        tokens: int = 256,
        temperature: float = 0.8,
        seed: int | None = None,
    ) -> Answer:
        """The service's answer to messages, each with a `role` and a `content`."""
        body = {"model": self._model_named(run, step), "messages": messages}
        settings = {"max_tokens": tokens, "temperature": temperature, "seed": seed}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return Answer(self._connection.open("POST", "/chat/completions", body | settings | streamed))

    def _model_named(self, name: str, step: int | Literal["best"] | None) -> str:
        """As the API takes it. A remote service is sent a folder of this machine, once until that changes."""
        found = run_or_origin(name, self.show, has_a_step=step is not None)
        if isinstance(found, Run):
            return found.id + ("" if step is None else f"@{step}")
        if self._connection.is_own or not Path(found).is_dir():
            return found
        from raytrain.client.uploads import with_uploads
        from raytrain.spec.sections.evaluation import subject_of

        state = (
            found,
            *(path.stat().st_ctime_ns for path in sorted(Path(found).iterdir()) if path.is_file()),
        )
        if state not in self._sent_models:
            self._sent_models[state] = with_uploads(
                self._connection, subject_of(found), lambda *_: None, {}
            ).name
        return self._sent_models[state]

    @cached_property
    def _sent_models(self) -> dict[tuple[object, ...], str]:
        return {}

    def fetch_files(self, run: str, folder: str | os.PathLike[str]) -> list[Path]:
        """Its TensorBoard events and profiler traces, or what a command that ran `anywhere` wrote."""
        found = self.show(run)
        if found.kind == COMMAND:
            from raytrain.client.command_output import fetch_output

            return fetch_output(self._connection, found.id, Path(folder))
        with self._connection.open("GET", self._path(run, "files")) as response:
            return unpack_into(response, Path(folder), overwrite=True)

    def publish(
        self,
        run: str,
        repo: str,
        *,
        private: bool = True,
        token: str | None = None,
        gguf: Quantization | None = None,
        include: Sequence[str] = (),
    ) -> Run:
        """The model passes through this machine, so that the Hub token does not leave it.

        Of a run's own code, it has the modules that the factories import, and the files in `include`.
        """
        hub.check_repo(repo)
        token = token or hub.own_token()
        run_id = self.show(run).id
        path = f"/runs/{run_id}/publication"
        request = HubRequest(secrets.token_hex(8), repo, private, gguf, list(include))
        code = self._call(PublishedCode, "GET", f"{path}/code", include=request.include)
        if code.left_out:
            advice = "No factory imports them. `--include FILE` adds one."
            log.warning("note: not published: %s. %s", some_of(code.left_out), advice)
        self._call(Run, "PUT", f"{path}/request", request)
        with scratch_folder() as folder:
            with self._connection.open("GET", path, gguf=gguf, include=request.include) as response:
                unpack_into(response, folder, overwrite=True)
                step = int(response.headers["Raytrain-Step"])
            tracker = _ServiceTracker(self._connection, run_id, request.id, step)
            hub.upload(folder, repo, token, private=private, tracker=tracker)
        published = tracker.finish()
        if not tracker.is_wanted():
            raise RaytrainError(f"{repo} got the files, but a later request has taken the place of this one")
        return published


def run_or_origin(name: str, show: Callable[[str], R], *, has_a_step: bool) -> R | str:
    """The run of that name, or else a folder's absolute path, or else a Hub id."""
    name = os.fspath(name)
    is_a_path = name.startswith(("/", "./", "../")) or name in (".", "..")
    try:
        if not is_a_path:
            return show(name)
    except (NotFound, ServiceUnreachable):
        if "/" not in name and not Path(name, "config.json").exists():
            raise
    if has_a_step:
        raise BadInput(f"a step is for a run, and {name} is none")
    return str(Path(name).resolve()) if is_a_path or Path(name).exists() else name


class _ServiceTracker(hub.Tracker):
    """Keeps the service up to date with an upload from this machine."""

    def __init__(self, connection: Connection, run_id: str, request_id: str, step: int) -> None:
        self._call = connection.call
        self._path = f"/runs/{run_id}"
        self._request_id = request_id
        self._step = step

    def is_wanted(self) -> bool:
        last = self._call(Run, "GET", self._path).hub_request
        return last is not None and last.id == self._request_id

    def last_wish(self) -> hub.HubTarget | None:
        last = self._call(Run, "GET", self._path).hub_request
        return hub.HubTarget(last.repo, last.private) if last else None

    def saw(self, url: str, private: bool) -> None:
        self._report("seen", url, private)

    def sending(self, url: str, private: bool) -> None:
        self._report("sending", url, private)

    def sent(self, url: str, private: bool) -> None:
        self._result = url, private
        self._report("sent", url, private)

    def finish(self) -> Run:
        return self._report("done", *self._result)

    def _report(self, stage: str, url: str, private: bool) -> Run:
        link = {
            "url": url,
            "private": private,
            "step": self._step,
            "request": self._request_id,
            "stage": stage,
        }
        return self._call(Run, "PUT", f"{self._path}/publication", link)
