"""The keeper as a program. Its handover comes on stdin, so that no other account can see it."""

import json
import os
import sys

from raytrain.handover import Handover, forget_handover
from raytrain.keeper.agent import CommandAgent
from raytrain.keeper.channels import FileChannel, HttpChannel
from raytrain.keeper.waiting import WaitingRoom
from raytrain.types.commands import Keeper
from raytrain.utils.processes import identify, own_pid_space


def main(keeper_id: str) -> None:
    encoded = sys.stdin.buffer.read()
    if not encoded:
        return
    handover = Handover(**json.loads(encoded))
    if handover.mailbox:
        _serve_on_node(keeper_id, handover)
    else:
        _serve_for_submitter(keeper_id, handover)


def _serve_on_node(keeper_id: str, handover: Handover) -> None:
    # A Ray task started this process, and Ray kills the children of a worker that ends. A grandchild lives.
    if os.fork() != 0:
        return
    keeper = Keeper(keeper_id, own_pid_space(), identify(os.getpid()))
    CommandAgent(keeper, handover, FileChannel(handover.mailbox)).serve()


def _serve_for_submitter(keeper_id: str, handover: Handover) -> None:
    keeper = Keeper(keeper_id, own_pid_space(), identify(os.getpid()))
    channel = HttpChannel(handover)
    agent = CommandAgent(keeper, handover, channel)
    has_succeeded = agent.serve(WaitingRoom(keeper, handover, channel).wait)
    if has_succeeded:
        forget_handover(handover.run)


main(sys.argv[1])
