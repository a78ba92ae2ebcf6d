"""A lease: this process is its keeper, and its command has this terminal."""

import os
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from raytrain.client import Client
from raytrain.client.commands import CommandRequest
from raytrain.keeper.agent import CommandAgent
from raytrain.keeper.channels import HttpChannel
from raytrain.types.commands import Exit, Keeper, KeeperOrders
from raytrain.types.runs import LEASE, RunDetail
from raytrain.utils.processes import identify, own_space


class Lease:
    def __init__(self, client: Client, request: CommandRequest, tell: Callable[[str], None]) -> None:
        keeper = Keeper(secrets.token_hex(8), own_space(), identify(os.getpid()))
        self.run: RunDetail
        self.run, handover = client.queue_for(keeper, request, LEASE)

        def tell_if_open(text: str) -> None:
            with suppress(OSError):  # the terminal is closed
                tell(text)

        self._keeping = CommandAgent(keeper, handover, HttpChannel(handover), tell_if_open)

    def wait_for_its_turn(self) -> KeeperOrders:
        return self._keeping.next_grant()

    def hold(self, orders: KeeperOrders) -> Exit:
        assert orders.grant
        for number in (signal.SIGINT, signal.SIGQUIT):  # those are for the command
            signal.signal(number, lambda *_: None)
        ending = self._keeping.run(orders)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if self._keeping.deliver(orders.grant.attempt, ending, patiently=False) is None:
            self._deliver_in_the_background(orders.grant.attempt, ending)
        return ending

    def _deliver_in_the_background(self, attempt: int, ending: Exit) -> None:
        sys.stdout.flush()
        if not os.fork():
            try:
                os.setsid()
                for stream in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
                self._keeping.deliver(attempt, ending)
            finally:
                os._exit(0)
