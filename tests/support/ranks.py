"""Runs a function as the two ranks of a process group."""

import multiprocessing


def run_as_two_ranks(target, *arguments, seconds):
    """Each process gets its rank after the arguments, and must end well in that time."""
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=target, args=(*arguments, rank)) for rank in (0, 1)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(seconds)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
