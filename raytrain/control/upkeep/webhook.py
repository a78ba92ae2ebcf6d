"""Tells a Slack-style webhook of runs that end. No run ever waits for it."""

import html
import logging
import time
from collections.abc import Callable
from urllib.request import Request

import msgspec

from raytrain.control.accounts.privacy import Viewer
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.lifecycle import State
from raytrain.types.runs import TRAINING, Run
from raytrain.types.users import Caller, Role
from raytrain.utils import formatting as fmt
from raytrain.utils.backoff import RetrySchedule
from raytrain.utils.http import opener_for
from raytrain.utils.networks import is_plain_http
from raytrain.utils.threads import in_thread

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = RetrySchedule(5, 60, 600)


def send_due_notices(
    home: Home, store: Store, now: float, heartbeat: Callable[[], None] = lambda: None
) -> None:
    for notice in store.notices.due(now):
        heartbeat()
        try:
            _notify(home, store, notice.run)
        except Exception as error:  # No answer from the webhook may stop this loop.
            log.warning("the webhook was not told of run %s: %s", notice.run, error)
            delay = RETRY_SECONDS.next_delay(notice.tries)
            if delay is not None:
                store.notices.put_off(notice.run, time.time() + delay)
                continue
        store.notices.remove(notice.run)


def _notify(home: Home, store: Store, run_id: str) -> None:
    """Does nothing if the webhook has been removed, or the run retried, since the run ended."""
    if not store.cluster.settings().webhook:
        return
    run = store.views.get(run_id)
    if not run.state.is_final:
        return
    url = home.webhook_file.read_text()
    if is_plain_http(url) and not store.cluster.settings().webhook_allows_http:
        raise BadInput("its URL is plain HTTP to another host: set it again, with --allow-http")
    message = msgspec.json.encode(_message(_as_members_see_it(home, store, run)))
    request = Request(url, message, {"Content-Type": "application/json"})
    # A thread sends it, since the socket's timeout covers neither DNS nor an answer that trickles in.
    sending = in_thread(opener_for(url).open, request, None, TIMEOUT_SECONDS)
    sending.result(2 * TIMEOUT_SECONDS).close()


def _as_members_see_it(home: Home, store: Store, run: Run) -> Run:
    """Every member may be reading the channel, so it gets only what another member would see of the run."""
    if not any(account.role is Role.MEMBER for account in store.users.accounts().values()):
        return run
    return Viewer(home, store, Caller(role=Role.MEMBER)).runs([run])[0]


def _message(run: Run) -> dict[str, object]:
    # Slack reads <...> as a link or a mention, and * or _ as markup.
    text = html.escape(f"Run {run.id} ({run.name}, by {run.owner}) {_describe_ending(run)}", quote=False)
    fields = ("id", "name", "owner", "state", "reason", "loss", "val_loss")
    return {"text": text, "mrkdwn": False, "run": {name: getattr(run, name) for name in fields}}


def _describe_ending(run: Run) -> str:
    if run.kind != TRAINING:
        return f"{run.state}: {run.reason}" if run.reason else run.state.value
    if run.state is State.SUCCEEDED:
        validation = "" if run.val_loss is None else f", validation loss {fmt.loss(run.val_loss)}"
        return f"succeeded: loss {fmt.loss(run.loss)}{validation} after {fmt.count(run.tokens)} tokens"
    if run.state is State.CANCELLED:
        return f"was cancelled at step {run.step:,}"
    return f"{run.state} at step {run.step:,}: {run.reason}"
