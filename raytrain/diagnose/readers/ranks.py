"""Tells a step that another rank has printed already from a training that begins again."""

import re

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.metrics import Record

MAX_RANKS = 4096
# As torchrun, srun, mpirun and Ray label a process's lines.
_RANK = re.compile(r"\[(?:rank ?|default|\d+,)\d+\](?:<stdout>)?:? ?| *\d+: |\(\w+ pid=\d[^)]*\) ")


def without_rank(line: str) -> str:
    label = _RANK.match(line)
    return line[label.end() :] if label else line


class Repeats:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._training: tuple[str, int | None] | None = None
        self._step_of_rank: dict[str, float] = {}

    def has(self, line: str, record: Record, total: int | None, form: str) -> bool:
        label = _RANK.match(line)
        rank = label[0].strip() if label else ""
        step = record["step"] or 0
        last = self._attempts.last_record
        last_step = last.get("step")
        own_step = self._step_of_rank.get(rank, -1)

        if last_step is None or step > last_step or self._training != (form, total):
            is_repeat = False
        elif step == last_step:
            is_repeat = record.keys() <= last.keys()
        elif rank:  # A rank's output may be buffered, and so come long after the others'.
            is_repeat = step > own_step
        else:  # Ranks wait for each other in every step, so one is never further behind.
            is_repeat = step == last_step - 1 and not self._attempts.current.failure

        goes_back = not is_repeat and (last_step is None or step < last_step)
        if goes_back or len(self._step_of_rank) > MAX_RANKS:
            self._step_of_rank.clear()
        self._step_of_rank[rank] = step
        self._training = (form, total)
        return is_repeat
