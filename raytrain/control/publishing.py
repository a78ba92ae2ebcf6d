"""Publishing by the service, for the page's button and for a spec's `publish`. It never fails a run."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from raytrain.control.exports import open_publication
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.publications import Publication
from raytrain.types.runs import Quantization
from raytrain.utils import hub
from raytrain.utils.scratch import scratch_folder

RETRY_SECONDS = (5, 60, 600)


def order_publication(
    home: Home,
    store: Store,
    run_id: str,
    repo: str,
    private: bool,
    token: str,
    gguf: Quantization | None = None,
) -> None:
    home.keep_secret(home.hub_token(run_id), token)
    store.publications.add(run_id, repo, private, gguf)


def publish_all_that_are_due(
    home: Home, store: Store, now: float, heartbeat: Callable[[int], None] = lambda _: None
) -> None:
    """`heartbeat` is told the most bytes that are about to be sent."""
    for order in store.publications.due(now):
        try:
            heartbeat((6 if order.gguf else 4) * store.views.get(order.run).parameters)
            store.publications.note_published(order.run, _upload(home, store, order))
        except Exception as error:
            if order.tries < len(RETRY_SECONDS) and not isinstance(error, BadInput | hub.HubRefusal):
                store.publications.put_off(order.run, time.time() + RETRY_SECONDS[order.tries], str(error))
                continue
            store.publications.give_up(order.run, str(error))
        home.hub_token(order.run).unlink(missing_ok=True)


def _upload(home: Home, store: Store, order: Publication) -> str:
    if not home.hub_token(order.run).exists():
        raise BadInput("the service no longer has the Hub token, which is never archived")
    with scratch_folder(home.scratch) as scratch:
        for name, source in open_publication(home, store, order.run, order.gguf).files.items():
            with source, Path(scratch, name).open("wb") as target:
                shutil.copyfileobj(source, target)
        return hub.upload(
            Path(scratch), order.repo, home.hub_token(order.run).read_text(), private=order.private
        )
