"""/api/v1/runs."""

from typing import Annotated, Any, BinaryIO, Literal

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.responses import StreamingResponse

from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint
from raytrain.artifacts.export import as_tar, open_export
from raytrain.data.plans import DataPlan
from raytrain.data.tokenizers import TokenizerStore
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.metrics import Record
from raytrain.runs import Checkpoints, LogLine, Priority, Run, RunDetail, State
from raytrain.server.bodies import Body, Position, UserName
from raytrain.server.control import Control, WrongState
from raytrain.spec.values import Count
from raytrain.store import Store

MAX_LOG_LINES = 10_000


class Submission(Body):
    spec: dict[str, Any]
    owner: UserName = "anonymous"


class Resumption(Body):
    workers: Count | None = None


class NewPriority(Body):
    priority: Priority


def run_routes(home: Home, store: Store) -> APIRouter:
    router, control, views = APIRouter(prefix="/runs", tags=["runs"]), Control(home, store), store.views

    def resolve(run: str) -> str:
        return store.runs.resolve(run)

    RunId = Annotated[str, Depends(resolve)]

    @router.post("", status_code=201)
    def submit(
        body: Submission, idempotency_key: Annotated[str | None, Header(max_length=200)] = None
    ) -> RunDetail:
        """Requests with the same Idempotency-Key make one run."""
        return views.detail(control.submit(body.spec, body.owner, idempotency_key))

    @router.get("")
    def search(
        state: Annotated[list[State] | None, Query()] = None,
        owner: str | None = None,
        name: str | None = None,
        limit: Position | None = None,
    ) -> list[Run]:
        """Newest first. `name` may hold `*` and `?`."""
        return views.search(state or (), owner, name, limit)

    @router.get("/{run}/metrics", response_model=list[Record])
    def metrics(run_id: RunId, after: Position = 0) -> Response:
        """Every logged step past `after`."""
        return Response(store.curves.as_json(run_id, after), media_type="application/json")

    @router.get("/{run}/logs")
    def logs(run_id: RunId, after: Position = 0, last: Position | None = None) -> list[LogLine]:
        """Up to 10,000 lines past the line whose id is `after`; with `last`, only so many of the newest."""
        if last is not None:
            return store.history.last_lines(run_id, after, min(last, MAX_LOG_LINES))
        return store.history.lines(run_id, after, MAX_LOG_LINES)

    @router.get("/{run}/checkpoints")
    def checkpoints(run_id: RunId) -> Checkpoints:
        folder = CheckpointFolder(home.checkpoints(run_id))
        return Checkpoints(folder.steps()[::-1], folder.best())

    @router.get("/{run}/model", response_class=StreamingResponse)
    def model(
        run_id: RunId, step: Position | Literal["best"] | None = None, adapter: bool = False
    ) -> Response:
        """The weights and the tokenizer, as a tar file: of the newest checkpoint, or of that `step`."""
        if adapter and not store.runs.setting(run_id, "model.lora"):
            raise BadInput(f"run {run_id} has no adapter, because its spec has no model.lora")
        plan = store.runs.data_plan(run_id)
        tokenizer = plan and msgspec.json.decode(plan, type=DataPlan).tokenizer
        tokenizer_files = TokenizerStore(home.tokenizers).files(tokenizer) if tokenizer else []
        at = None if step is None else str(step)
        try:
            export = open_export(CheckpointFolder(home.checkpoints(run_id)), tokenizer_files, at, adapter)
        except (NoCheckpoint, BadInput) as error:
            raise type(error)(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None
        return _download(export.files, f"{run_id}-step-{export.step}", {"Raytrain-Step": str(export.step)})

    @router.get("/{run}/files", response_class=StreamingResponse)
    def files(run_id: RunId) -> Response:
        """Its TensorBoard events and profiler traces, as a tar file."""
        if not (paths := sorted(home.outputs(run_id).glob("*"))):
            raise WrongState(f"run {run_id} has no files: logging.tensorboard and logging.profile make them")
        return _download({path.name: path.open("rb") for path in paths}, f"{run_id}-files", {})

    @router.post("/{run}/cancel")
    def cancel(run_id: RunId) -> Run:
        control.cancel(run_id)
        return views.get(run_id)

    @router.post("/{run}/pause")
    def pause(run_id: RunId) -> Run:
        """A running run stays running until its checkpoint is written."""
        control.pause(run_id)
        return views.get(run_id)

    @router.post("/{run}/resume")
    def resume(run_id: RunId, body: Resumption | None = None) -> Run:
        control.resume(run_id, body.workers if body else None)
        return views.get(run_id)

    @router.post("/{run}/retry")
    def retry(run_id: RunId) -> Run:
        control.retry(run_id)
        return views.get(run_id)

    @router.post("/{run}/restart")
    def restart(run_id: RunId) -> Run:
        """From its newest checkpoint, without writing another."""
        control.restart(run_id)
        return views.get(run_id)

    @router.post("/{run}/sample")
    def ask_for_a_sample(run_id: RunId) -> Run:
        """A running run adds one to its samples, after its next step."""
        control.ask_for_a_sample(run_id)
        return views.get(run_id)

    @router.post("/{run}/priority")
    def set_priority(run_id: RunId, body: NewPriority) -> Run:
        control.set_priority(run_id, body.priority)
        return views.get(run_id)

    @router.get("/{run}")
    def show(run_id: RunId) -> RunDetail:
        """`run` is an id, the start of one, or a name."""
        return views.detail(run_id)

    @router.get(":find")
    def find(run: str) -> RunDetail:
        """The same, for a name that cannot stand in a path."""
        return views.detail(resolve(run))

    return router


def _download(files: dict[str, BinaryIO], name: str, headers: dict[str, str]) -> Response:
    headers = headers | {"Content-Disposition": f'attachment; filename="{name}.tar"'}
    return StreamingResponse(as_tar(files), headers=headers, media_type="application/x-tar")
