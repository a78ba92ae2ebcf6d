"""Files from users' own machines."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field
from starlette.requests import ClientDisconnect

from raytrain.artifacts.uploads import lay_out
from raytrain.control.accounts.quotas import Quotas
from raytrain.data.sources.listing import MAX_FILES
from raytrain.data.sources.recipes import digest_of
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, Who
from raytrain.server.schemas import Body
from raytrain.store import Store
from raytrain.utils import formatting as fmt
from raytrain.utils.files import sync
from raytrain.utils.scratch import scratch_folder

SPARE_BYTES = 2**28  # that no upload may take from running runs; of a small disk, a tenth
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Offer(Body):
    sizes: Annotated[dict[Digest, Annotated[int, Field(ge=0)]], Field(max_length=MAX_FILES)]


class NewBundle(Body):
    files: Annotated[dict[str, Digest], Field(min_length=1, max_length=MAX_FILES)]  # by relative path


@dataclass(frozen=True)
class Uploaded:
    sha256: str


@dataclass(frozen=True)
class Place:
    folder: str


def upload_routes(home: Home, store: Store) -> APIRouter:
    router = APIRouter(prefix="/uploads", tags=["uploads"])

    def lacking(owner: str, digests: list[str]) -> list[str]:
        own = store.uploads.files(owner)
        return [digest for digest in digests if digest not in own or not (home.uploads / digest).exists()]

    def check_room(owner: str, size: int) -> None:
        Quotas(home, store, owner).check_storage(size, "the upload")
        disk = shutil.disk_usage(home.root)
        if size and size > disk.free - min(SPARE_BYTES, disk.total // 10):
            raise RaytrainError(f"the service's disk is too full for that: {fmt.size(disk.free)} are free")

    @router.post("/missing", **MEMBER)
    def missing(body: Offer, caller: Who) -> list[str]:
        """Which of these the caller has not sent yet. It refuses now what would be refused then."""
        digests = lacking(caller.name or "", list(body.sizes))
        if digests:
            check_room(caller.name or "", sum(body.sizes[digest] for digest in digests))
        return digests

    @router.post("", status_code=201, **MEMBER)
    async def upload(request: Request, caller: Who) -> Uploaded:
        """The body is one file's content."""
        owner = caller.name or ""
        digest = hashlib.sha256()
        await run_in_threadpool(check_room, owner, int(request.headers.get("content-length", 0)))
        with scratch_folder(home.scratch) as scratch:
            with (partial := Path(scratch, "upload")).open("wb") as file:
                try:
                    async for block in request.stream():
                        digest.update(block)
                        await run_in_threadpool(file.write, block)
                except ClientDisconnect:
                    raise BadInput("the upload broke off") from None
            await run_in_threadpool(keep, owner, partial, digest.hexdigest())
        return Uploaded(digest.hexdigest())

    def keep(owner: str, partial: Path, digest: str) -> None:
        sync(partial)
        home.uploads.mkdir(parents=True, exist_ok=True)
        quotas = Quotas(home, store, owner)
        quotas.stored_bytes()  # measured outside the lock
        with store.transaction():
            if digest not in store.uploads.files(owner):
                quotas.check_storage(partial.stat().st_size, "the upload")
            store.uploads.add_file(owner, digest, partial.stat().st_size)
            if not (home.uploads / digest).exists():
                partial.rename(home.uploads / digest)
                sync(home.uploads)

    @router.post("/bundles", status_code=201, **MEMBER)
    def bundle(body: NewBundle, caller: Who) -> Place:
        """A folder that holds uploaded files under these names, for the paths of the caller's specs."""
        owner = caller.name or ""
        _check_names(body.files)
        bundle_id = digest_of(owner, sorted(body.files.items()))
        with store.transaction():
            absent = lacking(owner, list(body.files.values()))
            if absent:
                raise BadInput(f"you have uploaded no file with the digest {absent[0]}")
            store.uploads.add_bundle(bundle_id, owner, body.files)
        return Place(str(lay_out(home, bundle_id, body.files)))

    return router


def _check_names(files: dict[str, str]) -> None:
    for name in files:
        parts = name.encode(errors="replace").split(b"/")
        is_plain = all(part not in (b"", b".", b"..") and len(part) <= 255 for part in parts)
        if not is_plain or len(parts) > 32 or sum(map(len, parts)) > 2000 or not name.isprintable():
            raise BadInput(f"{name[:200]!a} is not a plain relative path")
        if any(str(folder) in files for folder in PurePosixPath(name).parents):
            raise BadInput(f'"{name}" lies under a name that is a file')
