"""The routes about the cluster as a whole, and its settings."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field, HttpUrl, PlainSerializer

from raytrain.control.fitting import unusable_gpus
from raytrain.control.runs import overview, removals
from raytrain.control.upkeep.gc import Collector
from raytrain.data.cache.index import CacheIndex
from raytrain.data.sources.access_policy import checked_allowance
from raytrain.errors import BadInput, NotFound
from raytrain.home import Home
from raytrain.server.auth.access import ADMIN, MEMBER, VIEWER, Seen, Who
from raytrain.server.schemas import Body, json_answer
from raytrain.spec.values import Duration, Name, Text, Whole, expect
from raytrain.store import Store
from raytrain.types.status import ClusterView, NodeStatus, Removal, Settings, Status
from raytrain.utils.networks import is_plain_http

MAX_LISTED = 1000
Seconds = Annotated[float, Field(ge=0)]


class SettingsChange(Body):
    """A field that is left out stays as it is."""

    cache_budget_bytes: Whole = Settings.cache_budget_bytes
    min_run_seconds: Seconds = Settings.min_run_seconds
    hang_seconds: Annotated[float, Field(ge=1)] = Settings.hang_seconds
    warm_seconds: Seconds = Settings.warm_seconds
    share_processes: bool = Settings.share_processes
    proof: Literal["gpu", "always", "off"] = Settings.proof
    default_time_seconds: Duration = Settings.default_time_seconds
    max_time_seconds: Duration = Settings.max_time_seconds
    grace_seconds: Annotated[float, Field(ge=0, le=3600)] = Settings.grace_seconds
    idle_lease_seconds: Annotated[Literal[0] | Duration, expect("0, or a time such as 30m")] = 1800
    webhook: Annotated[HttpUrl, PlainSerializer(str)] | None = None
    webhook_allows_http: bool = False
    devices: list[Whole] | None = None
    public_queue: bool = False
    allowed: list[Text] = Field(default_factory=list, max_length=1000)
    keep_days: Seconds = Settings.keep_days


class Collection(Body):
    keep_days: Seconds | None = None
    dry_run: bool = False


class Chosen(Body):
    runs: Annotated[list[Name], Field(max_length=MAX_LISTED)]  # or sweeps


class Drain(Body):
    node: str  # a host name, or a node's id or the start of it
    gpu: Whole | None = None
    drained: bool = True


def cluster_routes(home: Home, store: Store, index: CacheIndex) -> APIRouter:
    router = APIRouter(tags=["cluster"])

    @router.get("/status", response_model=Status, **VIEWER)
    def status(seen: Seen, limit: Annotated[int, Query(ge=0, le=MAX_LISTED)] = MAX_LISTED) -> Response:
        """It lists `limit` waiting runs, and as many paused ones. `totals` counts all."""
        return json_answer(seen.status(overview.status(home, store, index, limit)))

    @router.get("/nodes", **MEMBER)
    def nodes() -> list[NodeStatus]:
        return (store.cluster.view() or ClusterView()).nodes

    @router.post("/plan/removal", **MEMBER)
    def plan_removal(body: Chosen, caller: Who) -> list[Removal]:
        """What `rm` would remove of these runs and sweeps. It changes nothing."""
        return removals.plan(home, store, body.runs, caller)

    @router.post("/gc", **MEMBER)
    def collect_garbage(body: Collection, caller: Who) -> list[Removal]:
        """A member's reaches only what is theirs."""
        days = store.cluster.settings().keep_days if body.keep_days is None else body.keep_days
        return Collector(home, store, days, None if caller.is_admin else caller.name).collect(
            dry_run=body.dry_run
        )

    @router.get("/settings", **ADMIN)
    def settings() -> Settings:
        return store.cluster.settings()

    @router.patch("/settings", **ADMIN)
    def change_settings(body: SettingsChange) -> Settings:
        changes = body.model_dump(exclude_unset=True)
        if "allowed" in changes:
            changes["allowed"] = sorted(set(map(checked_allowance, body.allowed)))
        if body.webhook:  # its path is a secret
            if is_plain_http(str(body.webhook)) and not body.webhook_allows_http:
                raise BadInput(
                    "the webhook is plain HTTP to another host, where anybody on the network could read its "
                    "URL and its posts. Use https, or on a network that you trust, add --allow-http"
                )
            changes["webhook_allows_http"] = body.webhook_allows_http
            home.keep_secret(home.webhook_file, str(body.webhook))
            changes["webhook"] = f"{body.webhook.scheme}://{body.webhook.host}/…"
        elif "webhook" in changes:
            home.webhook_file.unlink(missing_ok=True)
        store.cluster.change_settings(**changes)
        return store.cluster.settings()

    @router.post("/drain", **ADMIN)
    def drain(body: Drain) -> Settings:
        """Runs there checkpoint and move, and nothing new starts there."""
        suffix = "" if body.gpu is None else f":{body.gpu}"
        with store.transaction():
            drained = set(store.cluster.settings().drained)
            given = f"{body.node}{suffix}"
            place = given if given in drained else f"{_node_name(store, body)}{suffix}"
            drained = drained | {place} if body.drained else drained - {place}
            store.cluster.change_settings(drained=sorted(drained))
            if not body.drained:
                unusable_gpus.try_again(store, place)
        return store.cluster.settings()

    return router


def _node_name(store: Store, drain: Drain) -> str:
    """A host name outlives a restart, so it is preferred to an id wherever it names one node."""
    workers = (store.cluster.view() or ClusterView()).workers
    matching = [w for w in workers if drain.node == w.host or (drain.node and w.node.startswith(drain.node))]
    if not matching:
        raise NotFound(f'no node has the name or id "{drain.node}"; `raytrain status` lists them')
    if drain.gpu is not None and not any(worker.device == f"gpu:{drain.gpu}" for worker in matching):
        raise NotFound(f"{drain.node} has no GPU {drain.gpu}")
    host = matching[0].host
    nodes = {worker.node for worker in matching}
    if nodes == {worker.node for worker in workers if worker.host == host}:
        return host
    if len(nodes) > 1:
        raise NotFound(f'"{drain.node}" starts the ids of several nodes')
    return matching[0].node
