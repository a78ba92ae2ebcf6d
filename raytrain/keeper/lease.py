"""A lease, like `srun --pty`: the CLI's own process is the keeper, and the command has its terminal."""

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
from raytrain.utils.processes import identify, own_pid_space


class Lease:
    """Creating one puts it in the queue. `warn` shows a warning on the terminal."""

    def __init__(self, client: Client, request: CommandRequest, warn: Callable[[str], None]) -> None:
        keeper = Keeper(secrets.token_hex(8), own_pid_space(), identify(os.getpid()))
        run, handover = client.queue_for(keeper, request, LEASE)
        self.run: RunDetail = run

        def warn_terminal(text: str) -> None:
            with suppress(OSError):  # The terminal may be closed.
                warn(text)

        self._agent = CommandAgent(keeper, handover, HttpChannel(handover), warn_terminal)

    def wait_for_grant(self) -> KeeperOrders:
        return self._agent.wait_for_grant()

    def hold(self, orders: KeeperOrders) -> Exit:
        """Runs the command in this terminal until it ends."""
        assert orders.grant
        for signum in (signal.SIGINT, signal.SIGQUIT):  # Ctrl-C and Ctrl-\ are meant for the command.
            signal.signal(signum, lambda *_: None)
        ending = self._agent.run(orders)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        answer = self._agent.report_exit(orders.grant.attempt, ending, wait_for_service=False)
        if answer is None:
            self._report_exit_in_background(orders.grant.attempt, ending)
        return ending

    def _report_exit_in_background(self, attempt: int, ending: Exit) -> None:
        """Leaves a daemon to wait for the service, so that the user gets the terminal back."""
        sys.stdout.flush()
        if os.fork() != 0:
            return
        try:
            os.setsid()
            for standard_fd in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), standard_fd)
            self._agent.report_exit(attempt, ending)
        finally:
            os._exit(0)
