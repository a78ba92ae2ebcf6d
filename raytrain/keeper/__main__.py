"""The keeper as a program. Its handover comes on stdin, so that no other account can see it."""

import json
import os
import sys

from raytrain.handover import Handover, forget_handover
from raytrain.keeper.agent import CommandAgent
from raytrain.keeper.channels import FileChannel, HttpChannel
from raytrain.keeper.waiting import WaitingRoom
from raytrain.types.commands import Keeper
from raytrain.utils.processes import identify, own_space


def main(keeper_id: str) -> None:
    if not (text := sys.stdin.buffer.read()):
        return
    handover = Handover(**json.loads(text))
    if handover.mailbox and os.fork():  # Ray kills the children of a worker that ends
        return
    keeper = Keeper(keeper_id, own_space(), identify(os.getpid()))
    if handover.mailbox:
        CommandAgent(keeper, handover, FileChannel(handover.mailbox)).serve()
        return
    line = HttpChannel(handover)
    if CommandAgent(keeper, handover, line).serve(WaitingRoom(keeper, handover, line).wait):
        forget_handover(handover.run)


main(sys.argv[1])
