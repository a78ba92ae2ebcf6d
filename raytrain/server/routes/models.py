"""What a run has made: its checkpoints, its model and its files, and its place on the Hub."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, BinaryIO, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.export import BLOCK_BYTES, Export, as_tar
from raytrain.control.models.exports import (
    as_download,
    as_gguf,
    open_model,
    open_publication,
    published_code,
)
from raytrain.control.models.publishing import note_request, request_publication
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, OWNER, RunId
from raytrain.server.schemas import Body, HubToken, Position
from raytrain.spec.sections.outputs import Modules, Repo
from raytrain.spec.values import Text
from raytrain.store import Store
from raytrain.types.lifecycle import FINISHED_WELL, WrongState
from raytrain.types.runs import Checkpoints, HubRepo, HubRequest, PublishedCode, Quantization, Run

RequestId = Annotated[str, Field(pattern="^[0-9a-f]{8,32}$")]
Included = Annotated[list[Text] | None, Query(max_length=1000)]


class Wish(Body):
    repo: Repo
    private: bool = True
    gguf: Quantization | None = None
    include: Modules = Field(default_factory=list)


class PublishRequest(Wish):
    hub_token: HubToken


class OwnUpload(Wish):
    id: RequestId  # the client's choice, so that sending it twice makes one request


class Link(Body):
    url: Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9.:/_-]{1,400}$")]
    step: Position | None = None
    private: bool | None = None  # as the Hub reported it
    request: RequestId | None = None
    stage: Literal["seen", "sending", "sent", "done"] = "done"


def model_routes(home: Home, store: Store) -> APIRouter:
    router = APIRouter(prefix="/runs/{run}", tags=["models"])

    @router.get("/checkpoints", **MEMBER)
    def checkpoints(run_id: RunId) -> Checkpoints:
        folder = CheckpointFolder(home.checkpoints(run_id))
        return Checkpoints(folder.steps()[::-1], folder.best())

    @router.get("/model", response_class=StreamingResponse, **OWNER)
    def model(
        run_id: RunId,
        step: Position | Literal["best"] | None = None,
        adapter: bool = False,
        gguf: Quantization | None = None,
    ) -> Response:
        """The weights and the tokenizer, as a tar file: of the newest checkpoint, or of that `step`."""
        if adapter and gguf:
            raise BadInput("a GGUF file holds the whole model, with its adapter merged in")
        export = open_model(home, store, run_id, None if step is None else str(step), adapter)
        if gguf:
            with closing(export):
                export = Export(export.step, as_gguf(home, store, store.views.get(run_id), export, gguf))
        return _download_model(run_id, export if gguf else as_download(home, store, run_id, export))

    @router.get("/gguf", response_class=StreamingResponse, **OWNER)
    def gguf_file(
        run_id: RunId, step: Position | Literal["best"] | None = None, quantization: Quantization = "f16"
    ) -> Response:
        """As `/model` with `gguf`, but the file itself."""
        with closing(open_model(home, store, run_id, None if step is None else str(step))) as export:
            (file,) = as_gguf(home, store, store.views.get(run_id), export, quantization).values()
        headers = {
            "Content-Disposition": f'attachment; filename="{run_id}-step-{export.step}-{quantization}.gguf"'
        }
        headers["Content-Length"] = str(os.fstat(file.fileno()).st_size)
        return StreamingResponse(_blocks(file), headers=headers, media_type="application/octet-stream")

    @router.get("/files", response_class=StreamingResponse, **OWNER)
    def files(run_id: RunId) -> Response:
        """Its TensorBoard events and profiler traces, as a tar file."""
        Fetcher(home, store).under(run_id, home.outputs(run_id))
        paths = sorted(home.outputs(run_id).glob("[!.]*"))
        if not paths:
            raise WrongState(f"run {run_id} has no files: logging.tensorboard and logging.profile make them")
        return _download({path.name: path.open("rb") for path in paths}, f"{run_id}-files", {})

    @router.get("/publication", response_class=StreamingResponse, **OWNER)
    def publication(run_id: RunId, gguf: Quantization | None = None, include: Included = None) -> Response:
        """The model with its card and its events, as a tar file, for the caller to put on the Hub."""
        return _download_model(run_id, open_publication(home, store, run_id, gguf, include or ()))

    @router.get("/publication/code", **OWNER)
    def publication_code(run_id: RunId, include: Included = None) -> PublishedCode:
        """Which files of its own code would be published, and which left out."""
        return published_code(home, store, run_id, include or ())

    @router.put("/publication/request", **OWNER)
    def announce_upload(run_id: RunId, body: OwnUpload) -> Run:
        """The caller is about to upload it. This takes the place of any earlier request."""
        request = HubRequest(**body.model_dump())
        if request != store.publications.last_request(run_id):
            note_request(home, store, run_id, request)
        return store.views.get(run_id)

    @router.put("/publication", **OWNER)
    def note_published(run_id: RunId, body: Link) -> Run:
        """How far the caller's own upload has come. At `done`, the last request's link becomes the run's."""
        repo = HubRepo(body.url, body.private, body.step)
        if body.stage == "done":
            store.publications.note_published(run_id, repo, body.request)
            if body.request is None:
                home.forget_hub_tokens(run_id)
        elif body.private is None:
            raise BadInput(f"the stage {body.stage} needs `private`, as the Hub reported it")
        elif body.stage == "seen":
            store.publications.note_visibility(run_id, body.url, body.private)
        elif body.stage == "sending":
            store.publications.note_sending(run_id, body.url, body.private)
        else:
            store.publications.note_files(run_id, repo)
        return store.views.get(run_id)

    @router.post("/publication", status_code=202, **OWNER)
    def publish(run_id: RunId, body: PublishRequest) -> Run:
        """The service uploads it, once it is over. It keeps the token until then, outside its store.

        A second request takes the place of the first, which then begins no commit.
        """
        state = store.runs.state(run_id)
        if state.is_final and state not in FINISHED_WELL:
            raise WrongState(
                f"run {run_id} is {state}; `raytrain publish` can still upload its last checkpoint"
            )
        request_publication(
            home, store, run_id, body.repo, body.private, body.hub_token, body.gguf, body.include
        )
        return store.views.get(run_id)

    return router


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def _download_model(run_id: str, export: Export) -> Response:
    return _download(export.files, f"{run_id}-step-{export.step}", {"Raytrain-Step": str(export.step)})


def _download(files: dict[str, BinaryIO], name: str, headers: dict[str, str]) -> Response:
    headers = headers | {"Content-Disposition": f'attachment; filename="{name}.tar"'}
    return StreamingResponse(as_tar(files), headers=headers, media_type="application/x-tar")
