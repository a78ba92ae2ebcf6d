"""The routes about the cluster as a whole, its users and its settings."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field, HttpUrl, PlainSerializer

from raytrain.data.index import CacheIndex
from raytrain.errors import NotFound
from raytrain.home import Home
from raytrain.server import overview
from raytrain.server.bodies import Body, UserName
from raytrain.spec.values import Whole
from raytrain.status import ClusterView, Settings, Status, Usage, UserPolicy
from raytrain.store import Store
from raytrain.store.users import Account

Seconds = Annotated[float, Field(ge=0)]


class PolicyChange(Body):
    """A field that is left out stays as it is. A limit of null lifts it."""

    user: UserName
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    max_gpus: Annotated[float, Field(ge=0)] | None = None
    max_running: Whole | None = None


class SettingsChange(Body):
    """A field that is left out stays as it is."""

    cache_budget_bytes: Whole = Settings.cache_budget_bytes
    min_run_seconds: Seconds = Settings.min_run_seconds
    hang_seconds: Annotated[float, Field(ge=1)] = Settings.hang_seconds
    warm_seconds: Seconds = Settings.warm_seconds
    share_processes: bool = Settings.share_processes
    webhook: Annotated[HttpUrl, PlainSerializer(str)] | None = None
    devices: list[Whole] | None = None


class Drain(Body):
    node: str  # a host name, or a node's id or the start of it
    gpu: Whole | None = None
    drained: bool = True


def cluster_routes(home: Home, store: Store, index: CacheIndex) -> APIRouter:
    router = APIRouter(tags=["cluster"])

    @router.get("/status")
    def status() -> Status:
        return overview.status(home, store, index)

    @router.get("/usage")
    def usage() -> list[Usage]:
        return overview.usage(store)

    @router.patch("/usage")
    def change_policy(body: PolicyChange) -> UserPolicy:
        with store.transaction():
            before = store.users.accounts().get(body.user, Account()).policy
            policy = replace(before, **body.model_dump(exclude_unset=True, exclude={"user"}))
            store.users.set_policy(body.user, policy)
        return policy

    @router.get("/settings")
    def settings() -> Settings:
        return store.cluster.settings()

    @router.patch("/settings")
    def change_settings(body: SettingsChange) -> Settings:
        store.cluster.change_settings(**body.model_dump(exclude_unset=True))
        return store.cluster.settings()

    @router.post("/drain")
    def drain(body: Drain) -> Settings:
        """Runs there checkpoint and move, and nothing new starts there."""
        suffix = "" if body.gpu is None else f":{body.gpu}"
        with store.transaction():
            drained = set(store.cluster.settings().drained)
            given = f"{body.node}{suffix}"
            place = given if given in drained else f"{_node_name(store, body)}{suffix}"
            drained = drained | {place} if body.drained else drained - {place}
            store.cluster.change_settings(drained=sorted(drained))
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
    host, nodes = matching[0].host, {worker.node for worker in matching}
    if nodes == {worker.node for worker in workers if worker.host == host}:
        return host
    if len(nodes) > 1:
        raise NotFound(f'"{drain.node}" starts the ids of several nodes')
    return matching[0].node
