"""A run's states, what its user has asked for, and the table that decides every change of either.

`Runs.transition` in the store applies the table. Nothing else writes a state or a request.
"""

from enum import Enum, StrEnum

from raytrain.errors import RaytrainError


class State(StrEnum):
    PREPARING = "preparing"
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"

    @property
    def is_final(self) -> bool:
        return self not in UNFINISHED


FINISHED_WELL = (State.SUCCEEDED, State.STOPPED)
UNFINISHED = (State.PREPARING, State.QUEUED, State.RUNNING, State.PAUSED)


class Request(StrEnum):
    """What was asked of a run and takes a worker to carry out. It outlives attempts and the service."""

    PAUSE = "pause"
    STOP = "stop"


class Phase(Enum):
    """A state, with the request that is pending in it."""

    PREPARING = State.PREPARING, None
    PREPARING_TO_STOP = State.PREPARING, Request.STOP
    QUEUED = State.QUEUED, None
    QUEUED_TO_STOP = State.QUEUED, Request.STOP
    RUNNING = State.RUNNING, None
    PAUSING = State.RUNNING, Request.PAUSE
    STOPPING = State.RUNNING, Request.STOP
    PAUSED = State.PAUSED, None
    PAUSED_TO_STOP = State.PAUSED, Request.STOP
    SUCCEEDED = State.SUCCEEDED, None
    FAILED = State.FAILED, None
    CANCELLED = State.CANCELLED, None
    STOPPED = State.STOPPED, None

    def __init__(self, state: State, request: Request | None) -> None:
        self.state = state
        self.request = request

    @classmethod
    def of(cls, state: str, request: str | None) -> "Phase":
        return _PHASES[state, request]


_PHASES: dict[tuple[str, str | None], Phase] = {phase.value: phase for phase in Phase}


class Trigger(StrEnum):
    """Each value ends the sentence "the run cannot be ..."."""

    # Users' commands. A kill switch and a time limit ask for STOP too.
    PAUSE = "paused"
    RESUME = "resumed"
    STOP = "stopped"
    CANCEL = "cancelled"
    RETRY = "retried"
    RESTART = "restarted"
    # What the service finds.
    READY = "queued"  # its inputs are at hand
    START = "started"
    REQUEUE = "queued again"  # its attempt ended before the run did
    HOLD = "held"  # at a rung of its sweep
    SUSPEND = "suspended"  # it cannot go on until somebody frees disk space
    SUCCEED = "completed"
    REUSE = "answered"  # all that it would compute is known
    END_EARLY = "ended early"  # it is scored and saved at its step
    FAIL = "failed"
    RESTORE = "restored"  # from the archive


def _stay(*phases: Phase) -> dict[Phase, Phase]:
    return {phase: phase for phase in phases}


_OVER = [phase for phase in Phase if phase.state.is_final]
_OPEN = [phase for phase in Phase if not phase.state.is_final]
_ON_A_WORKER = (Phase.RUNNING, Phase.PAUSING, Phase.STOPPING)

# A phase that a trigger does not list refuses it. A stop outranks a pause, and only the run's end clears it.
TRANSITIONS: dict[Trigger, dict[Phase, Phase]] = {
    Trigger.PAUSE: {
        **_stay(*_OPEN),
        Phase.PREPARING: Phase.PAUSED,
        Phase.QUEUED: Phase.PAUSED,
        Phase.RUNNING: Phase.PAUSING,
    },
    Trigger.RESUME: {
        **_stay(*_OPEN),
        Phase.PAUSING: Phase.RUNNING,
        Phase.PAUSED: Phase.PREPARING,
        Phase.PAUSED_TO_STOP: Phase.PREPARING_TO_STOP,
    },
    Trigger.STOP: {
        **_stay(*Phase),
        Phase.PREPARING: Phase.PREPARING_TO_STOP,
        Phase.QUEUED: Phase.QUEUED_TO_STOP,
        Phase.RUNNING: Phase.STOPPING,
        Phase.PAUSING: Phase.STOPPING,
        Phase.PAUSED: Phase.PREPARING_TO_STOP,
        Phase.PAUSED_TO_STOP: Phase.PREPARING_TO_STOP,
    },
    Trigger.CANCEL: _stay(*_OVER) | dict.fromkeys(_OPEN, Phase.CANCELLED),
    Trigger.RETRY: dict.fromkeys(_OVER, Phase.PREPARING),
    Trigger.RESTART: {
        **dict.fromkeys((Phase.RUNNING, Phase.PAUSING, Phase.PAUSED), Phase.PREPARING),
        **dict.fromkeys((Phase.STOPPING, Phase.PAUSED_TO_STOP), Phase.PREPARING_TO_STOP),
    },
    Trigger.READY: {Phase.PREPARING: Phase.QUEUED, Phase.PREPARING_TO_STOP: Phase.QUEUED_TO_STOP},
    Trigger.START: {Phase.QUEUED: Phase.RUNNING, Phase.QUEUED_TO_STOP: Phase.STOPPING},
    Trigger.REQUEUE: {
        Phase.RUNNING: Phase.QUEUED,
        Phase.PAUSING: Phase.PAUSED,
        Phase.STOPPING: Phase.QUEUED_TO_STOP,
    },
    Trigger.HOLD: {
        Phase.RUNNING: Phase.PREPARING,
        Phase.PAUSING: Phase.PAUSED,
        Phase.STOPPING: Phase.STOPPED,
    },
    Trigger.SUSPEND: {
        Phase.RUNNING: Phase.PAUSED,
        Phase.PAUSING: Phase.PAUSED,
        Phase.STOPPING: Phase.PAUSED_TO_STOP,
    },
    Trigger.SUCCEED: dict.fromkeys(_ON_A_WORKER, Phase.SUCCEEDED),
    Trigger.REUSE: {Phase.PREPARING: Phase.SUCCEEDED},
    Trigger.END_EARLY: dict.fromkeys((*_ON_A_WORKER, Phase.PREPARING, Phase.PAUSED), Phase.STOPPED),
    Trigger.FAIL: dict.fromkeys(_OPEN, Phase.FAILED),
    Trigger.RESTORE: {
        **_stay(*Phase),
        Phase.QUEUED: Phase.PREPARING,
        Phase.QUEUED_TO_STOP: Phase.PREPARING_TO_STOP,
        Phase.RUNNING: Phase.PREPARING,
        Phase.PAUSING: Phase.PAUSED,
        Phase.STOPPING: Phase.PREPARING_TO_STOP,
    },
}

AWAITS_ITS_START_TIME = "waiting for its start time"
WHAT_NEXT = {
    Phase.PREPARING: "it joins the queue once its inputs are ready",
    Phase.PREPARING_TO_STOP: "it waits for a worker, which scores and saves it; then it is stopped",
    Phase.QUEUED: "it starts when its turn comes",
    Phase.QUEUED_TO_STOP: "it waits for a worker, which scores and saves it; then it is stopped",
    Phase.RUNNING: "it goes on to its end",
    Phase.PAUSING: "it writes a checkpoint; then it is paused",
    Phase.STOPPING: "it is scored and saved; then it is stopped",
    Phase.PAUSED: "it waits for `raytrain resume`",
    Phase.PAUSED_TO_STOP: "after `raytrain resume` it is scored and saved; then it is stopped",
}


class WrongState(RaytrainError):
    """The run's state does not allow what was asked."""


def next_phase(run_id: str, phase: Phase, trigger: Trigger) -> Phase:
    if phase not in TRANSITIONS[trigger]:
        state = f"over ({phase.state})" if phase.state.is_final else phase.state
        raise WrongState(f"run {run_id} is {state}, so it cannot be {trigger}")
    return TRANSITIONS[trigger][phase]
