"""The process that sends things away: runs to the archive, and models to the Hub. No run waits for it."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from raytrain.archive.lease import RENEW_SECONDS, ArchiveLease
from raytrain.archive.object_store import ObjectStore
from raytrain.archive.sending import Sender
from raytrain.control.models.publishing import Publisher
from raytrain.control.upkeep.health import ARCHIVE, PUBLISHER, Heartbeat
from raytrain.errors import Outage
from raytrain.home import Home
from raytrain.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS, OUTAGE_SECONDS = 0.2, 2.0
RELEASE_SECONDS = 5.0  # A lease that is not given back in this time expires by itself.


def _repeat(heartbeat: Heartbeat, task: Callable[[], object], pause: Callable[[], float]) -> None:
    def loop() -> None:
        while True:
            try:
                heartbeat.beat()
                task()
                heartbeat.beat()
                time.sleep(pause())
            except Exception:  # such as a full disk
                log.exception("the uploader goes on after a fault")
                heartbeat.beat()
                time.sleep(3 * OUTAGE_SECONDS)

    threading.Thread(target=loop, daemon=True).start()


def _keep_the_lease(lease: Callable[[], ArchiveLease], is_ending: threading.Event) -> None:
    """In a thread of its own, since one upload may take longer than the lease lasts."""
    while True:
        is_last = is_ending.is_set()
        try:
            if is_last:
                lease().release()
            else:
                lease().renew()
        except Outage:  # The sender reports that.
            pass
        except Exception:
            log.exception("the archive's lease was not renewed")
        if is_last:
            return
        is_ending.wait(RENEW_SECONDS)


def main(home: Home) -> None:
    store, archive, publisher = Store(home.store_file), Heartbeat(home, ARCHIVE), Heartbeat(home, PUBLISHER)
    is_ending = threading.Event()
    lease_thread = None
    if url := store.archiving.state().url:
        sender = Sender(home, store, url, archive.beat_before_sending)
        _repeat(
            archive,
            sender.send_all_that_is_due,
            lambda: OUTAGE_SECONDS if store.archiving.state().trouble else POLL_SECONDS,
        )
        lease_thread = threading.Thread(
            target=_keep_the_lease,
            args=(lambda: ArchiveLease(home, store, ObjectStore(url)), is_ending),
            daemon=True,
        )
        lease_thread.start()
    _repeat(publisher, Publisher(home, store).advance, lambda: 1.0)
    sys.stdin.read()  # the pipe closes when the supervisor ends, however it ends
    is_ending.set()
    if lease_thread:
        lease_thread.join(RELEASE_SECONDS)
    os._exit(0)  # S3's own shutdown would wait for a request that is under way


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])))
