"""The process that uploads runs to the archive, and models to the Hub. No run waits for it."""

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

ARCHIVE_POLL_SECONDS = 0.2
PUBLISHER_POLL_SECONDS = 1.0
OUTAGE_SECONDS = 2.0
RELEASE_SECONDS = 5.0  # A lease that is not given back in this time expires by itself.


def main(home: Home) -> None:
    store = Store(home.store_file)
    archive_heartbeat = Heartbeat(home, ARCHIVE)
    publisher_heartbeat = Heartbeat(home, PUBLISHER)
    stopping = threading.Event()

    lease_thread = None
    archive_url = store.archiving.state().url
    if archive_url:
        _start_archiving(home, store, archive_url, archive_heartbeat)
        lease_thread = _start_lease_thread(home, store, archive_url, stopping)
    _start_loop(publisher_heartbeat, Publisher(home, store).advance, pause=lambda: PUBLISHER_POLL_SECONDS)

    sys.stdin.read()  # The pipe closes when the supervisor ends, however it ends.
    stopping.set()
    if lease_thread:
        lease_thread.join(RELEASE_SECONDS)
    os._exit(0)  # At a normal exit, the S3 client would wait for a request that is under way.


def _start_archiving(home: Home, store: Store, url: str, heartbeat: Heartbeat) -> None:
    def pause() -> float:
        return OUTAGE_SECONDS if store.archiving.state().trouble else ARCHIVE_POLL_SECONDS

    sender = Sender(home, store, url, heartbeat.beat_before_sending)
    _start_loop(heartbeat, sender.send_all_that_is_due, pause)


def _start_loop(heartbeat: Heartbeat, task: Callable[[], object], pause: Callable[[], float]) -> None:
    """Repeats the task in a thread for ever. `pause` returns the seconds to sleep after each call."""

    def loop() -> None:
        while True:
            try:
                heartbeat.beat()
                task()
                heartbeat.beat()
                time.sleep(pause())
            except Exception:  # The fault may pass, as a full disk does.
                log.exception("the uploader goes on after a fault")
                heartbeat.beat()
                time.sleep(3 * OUTAGE_SECONDS)

    threading.Thread(target=loop, daemon=True).start()


def _start_lease_thread(home: Home, store: Store, url: str, stopping: threading.Event) -> threading.Thread:
    """Renews the archive's lease until `stopping` is set, and then releases it.

    The lease needs a thread of its own, since one upload may take longer than the lease lasts.
    """

    def loop() -> None:
        while True:
            is_stopping = stopping.is_set()
            try:
                lease = ArchiveLease(home, store, ObjectStore(url))
                if is_stopping:
                    lease.release()
                else:
                    lease.renew()
            except Outage:  # The sender reports an outage.
                pass
            except Exception:
                log.exception("the archive's lease was not renewed")
            if is_stopping:
                return
            stopping.wait(RENEW_SECONDS)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])))
