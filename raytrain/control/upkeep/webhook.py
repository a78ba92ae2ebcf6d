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
            if store.cluster.settings().webhook and (run := store.views.get(notice.run)).state.is_final:
                url = home.webhook_file.read_text()
                if is_plain_http(url) and not store.cluster.settings().webhook_allows_http:
                    raise BadInput("its URL is plain HTTP to another host: set it again, with --allow-http")
                message = msgspec.json.encode(_message(_for_the_group(home, store, run)))
                request = Request(url, message, {"Content-Type": "application/json"})
                # The socket's timeout covers neither a name's lookup nor an answer that trickles in.
                sending = in_thread(opener_for(url).open, request, None, TIMEOUT_SECONDS)
                sending.result(2 * TIMEOUT_SECONDS).close()
        except Exception as error:  # whatever it answers
            log.warning("the webhook was not told of run %s: %s", notice.run, error)
            delay = RETRY_SECONDS.next_delay(notice.tries)
            if delay is not None:
                store.notices.put_off(notice.run, time.time() + delay)
                continue
        store.notices.remove(notice.run)


def _for_the_group(home: Home, store: Store, run: Run) -> Run:
    """Once there are members, they may all read the channel, so it hears what another member would see."""
    if not any(account.role is Role.MEMBER for account in store.users.accounts().values()):
        return run
    return Viewer(home, store, Caller(role=Role.MEMBER)).runs([run])[0]


def _message(run: Run) -> dict[str, object]:
    if run.kind != TRAINING:
        ending = f"{run.state}: {run.reason}" if run.reason else run.state.value
    elif run.state is State.SUCCEEDED:
        validation = "" if run.val_loss is None else f", validation loss {fmt.loss(run.val_loss)}"
        ending = f"succeeded: loss {fmt.loss(run.loss)}{validation} after {fmt.count(run.tokens)} tokens"
    elif run.state is State.CANCELLED:
        ending = f"was cancelled at step {run.step:,}"
    else:
        ending = f"{run.state} at step {run.step:,}: {run.reason}"
    # Slack reads <...> as a link or a mention, and * or _ as markup.
    text = html.escape(f"Run {run.id} ({run.name}, by {run.owner}) {ending}", quote=False)
    about = {
        name: getattr(run, name) for name in ("id", "name", "owner", "state", "reason", "loss", "val_loss")
    }
    return {"text": text, "mrkdwn": False, "run": about}
