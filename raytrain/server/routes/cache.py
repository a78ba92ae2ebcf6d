"""/api/v1/cache."""

from typing import Any

from fastapi import APIRouter

from raytrain.control.accounts.quotas import OverLimit
from raytrain.control.models.lineage import awaited_runs
from raytrain.control.runs.overview import cache_entries
from raytrain.control.runs.submissions import Submissions
from raytrain.data.cache.index import CacheIndex
from raytrain.errors import BadInput, NotFound
from raytrain.server.auth.access import ADMIN, MEMBER, Seen, Who
from raytrain.server.schemas import Body
from raytrain.spec.loading import parse_submitted_spec
from raytrain.store import Store
from raytrain.types.lifecycle import WrongState
from raytrain.types.status import CacheBuild, CacheEntry


class BuildRequest(Body):
    spec: dict[str, Any]
    whole: bool = False


def cache_routes(store: Store, index: CacheIndex, submissions: Submissions) -> APIRouter:
    router = APIRouter(prefix="/cache", tags=["cache"])

    @router.get("", **MEMBER)
    def entries(seen: Seen) -> list[CacheEntry]:
        """Most recently used first."""
        return seen.cache(cache_entries(store, index))

    @router.post("/builds", status_code=201, **MEMBER)
    def start_build(body: BuildRequest, caller: Who) -> CacheBuild:
        """Tokenize what the spec trains on or, with `whole`, its sources to their ends."""
        spec = submissions.admitted(parse_submitted_spec(body.spec), caller)
        awaited = awaited_runs(spec)
        if awaited:
            raise BadInput(f"its tokenizer comes from run {awaited[0]}, which is not over: wait for it")
        limit = None if caller.is_admin else store.users.account(caller.name or "").policy.max_tokens
        if limit is not None and (body.whole or spec.last_step * spec.tokens_per_step > limit):
            raise OverLimit(caller.name or "", "max-tokens", f"{limit:,}", "this build may take more")
        member = None if caller.is_admin else caller.name
        return store.tokens.build(store.tokens.add_build(spec.to_json(), body.whole, member))

    @router.get("/builds/{build}", **MEMBER)
    def build(build: str, caller: Who) -> CacheBuild:
        """One of your own; an admin has everybody's."""
        return store.tokens.build(build, None if caller.is_admin else caller.name)

    @router.delete("/{key}", **ADMIN)
    def remove(key: str) -> CacheEntry:
        """`key` may be the start of one. An entry that an unfinished run needs is refused."""
        matches = [entry for entry in cache_entries(store, index) if entry.key.startswith(key)]
        if not matches:
            raise NotFound(f'no cache entry has the key "{key}"; `raytrain cache ls` lists them')
        if len(matches) > 1:
            raise BadInput(f'"{key}" starts the keys of {len(matches)} entries')
        entry = matches[0]
        with store.transaction():
            runs = store.tokens.runs_needing(entry.key)
            if runs:
                raise WrongState(f"entry {entry.key} is needed by unfinished runs: {', '.join(runs[:10])}")
            store.tokens.abandon_builds_of(entry.key)
            index.remove(entry.key)
        return entry

    return router
