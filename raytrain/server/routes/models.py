"""What a run has made: its checkpoints, its model and its files, and its place on the Hub."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, BinaryIO, Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.artifacts.export import BLOCK_BYTES, Export, as_tar
from raytrain.control.exports import as_gguf, open_model, open_publication, with_provenance
from raytrain.control.publishing import order_publication
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, OWNER, RunId
from raytrain.server.schemas import Body, HubToken, Position
from raytrain.spec.outputs import Repo
from raytrain.store import Store
from raytrain.types.lifecycle import FINISHED_WELL, WrongState
from raytrain.types.runs import Checkpoints, Quantization, Run


class PublishRequest(Body):
    repo: Repo
    private: bool = False
    gguf: Quantization | None = None
    hub_token: HubToken


class Link(Body):
    url: Annotated[str, Field(pattern=r"^https?://[A-Za-z0-9.:/_-]{1,400}$")]
    step: Position | None = None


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
                export = Export(export.step, as_gguf(home, store.views.get(run_id), export, gguf))
        return _download_model(run_id, export if gguf else with_provenance(home, store, run_id, export))

    @router.get("/gguf", response_class=StreamingResponse, **OWNER)
    def gguf_file(
        run_id: RunId, step: Position | Literal["best"] | None = None, quantization: Quantization = "f16"
    ) -> Response:
        """As `/model` with `gguf`, but the file itself."""
        with closing(open_model(home, store, run_id, None if step is None else str(step))) as export:
            (file,) = as_gguf(home, store.views.get(run_id), export, quantization).values()
        headers = {
            "Content-Disposition": f'attachment; filename="{run_id}-step-{export.step}-{quantization}.gguf"'
        }
        headers["Content-Length"] = str(os.fstat(file.fileno()).st_size)
        return StreamingResponse(_blocks(file), headers=headers, media_type="application/octet-stream")

    @router.get("/files", response_class=StreamingResponse, **OWNER)
    def files(run_id: RunId) -> Response:
        """Its TensorBoard events and profiler traces, as a tar file."""
        Fetcher(home, store).under(run_id, home.outputs(run_id))
        if not (paths := sorted(home.outputs(run_id).glob("[!.]*"))):
            raise WrongState(f"run {run_id} has no files: logging.tensorboard and logging.profile make them")
        return _download({path.name: path.open("rb") for path in paths}, f"{run_id}-files", {})

    @router.get("/publication", response_class=StreamingResponse, **OWNER)
    def publication(run_id: RunId, gguf: Quantization | None = None) -> Response:
        """The model with its card and its events, as a tar file, for the caller to put on the Hub."""
        return _download_model(run_id, open_publication(home, store, run_id, gguf))

    @router.put("/publication", **OWNER)
    def note_published(run_id: RunId, body: Link) -> Run:
        store.publications.note_published(run_id, body.url, body.step)
        home.forget_hub_tokens(run_id)
        return store.views.get(run_id)

    @router.post("/publication", status_code=202, **OWNER)
    def publish(run_id: RunId, body: PublishRequest) -> Run:
        """The service uploads it, once it is over. It keeps the token until then, outside its store.

        A second request takes the place of the first, which then makes no commit.
        """
        if (state := store.runs.state(run_id)).is_final and state not in FINISHED_WELL:
            raise WrongState(
                f"run {run_id} is {state}; `raytrain publish` can still upload its last checkpoint"
            )
        order_publication(home, store, run_id, body.repo, body.private, body.hub_token, body.gguf)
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
