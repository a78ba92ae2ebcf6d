"""The sizes that a run can have, its measured speed at each, and the way back from a size that fails."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from raytrain.control.assignments import Ending
from raytrain.control.isolation import Isolation
from raytrain.control.specs import spec_of
from raytrain.errors import DIVERGED
from raytrain.scheduling.snapshot import Elastic, Node
from raytrain.scheduling.speedups import place_of, useful_sizes
from raytrain.spec import Spec
from raytrain.spec.step_plans import plan_of, shape_of
from raytrain.store import Store
from raytrain.store.attempts import AttemptId, OpenAttempt
from raytrain.types.runs import TRAINING, Demand, Outcome, Place, Slot

# A speed is the median of an attempt's newest records. Its first record does not count, since it is slow.
MOST_RECORDS = 25
LEAST_RECORDS = 3
LEAST_STEPS = 20
MEASURING_SECONDS = 2.0  # between two readings of one attempt's speed
SPEED_SECONDS = 86400  # Then a size on one machine is tried again, since the machine may have been busy.
SHUNNED_SECONDS = (3600, 86400, 7 * 86400)  # after a size's first fault, its second, and any later one
_FAULTS = (Outcome.LOST, Outcome.FAILED, Outcome.OUT_OF_MEMORY)


class _Training(NamedTuple):
    """What an attempt's spec says about its sizes."""

    demand: Demand
    shape: str  # It is equal for runs that take as long for a step on as many workers.
    sizes: tuple[int, ...]
    batch_size: int
    obstacle: str | None  # why it stays at its least size, although it has a range
    has_own_code: bool


def why_it_cannot_grow(spec: Spec, demand: Demand) -> str | None:
    """For a spec with `auto` or a range of workers."""
    if not demand.gpu:
        return "on the CPU it keeps its size, so that its spec gives the same bits"
    if spec.train.deterministic:
        return "with train.deterministic it keeps its size, so that its spec gives the same bits"
    if spec.train.time:
        return "with train.time it keeps its size, since more workers would change its result"
    if demand.gpu < 1:
        return f"it uses only {demand.gpu:.0%} of a GPU"
    return None


def _training_of(spec: Spec, demand: Demand) -> _Training:
    resources = spec.resources
    obstacle = why_it_cannot_grow(spec, demand) if resources.is_elastic else None
    batch_size = spec.train.batch_size
    most = demand.workers if obstacle else resources.most_workers or batch_size
    alone = spec.model_copy(update={"resources": resources.model_copy(update={"workers": 1})})
    plan = plan_of(spec).without("cuda_graph")  # The graph and the micro-batch follow from the size.
    shape = shape_of(alone, plan.precision, plan.activation_checkpointing, plan.fast_paths, demand.cpus)
    sizes = useful_sizes(demand.workers, most, batch_size)
    if resources.is_elastic and len(sizes) == 1:
        obstacle = obstacle or "its range and its batch allow no more"
    return _Training(demand, shape, sizes, batch_size, obstacle, spec.trains_with_own_code)


class Sizes:
    """The scheduler has one. It keeps nothing that the store does not have."""

    def __init__(self, store: Store, isolation: Isolation) -> None:
        self._store = store
        self._isolation = isolation
        self._nodes: Mapping[str, Node] = {}
        # An attempt is read again once it has begun, because only then is its step plan known.
        self._trainings: dict[tuple[AttemptId, bool], _Training | None] = {}
        self._measured_at: dict[AttemptId, float] = {}

    def follow(self, attempts: Sequence[OpenAttempt], nodes: Sequence[Node]) -> dict[str, Elastic]:
        """Records the attempts' speeds. Returns what `plan` must know of each run that can be resized."""
        self._nodes = {node.id: node for node in nodes}
        open_ids = {attempt.id for attempt in attempts}
        self._trainings = {key: each for key, each in self._trainings.items() if key[0] in open_ids}
        self._measured_at = {key: at for key, at in self._measured_at.items() if key in open_ids}
        elastic = {}
        for attempt in attempts:
            if attempt.holding or not attempt.is_current:
                continue
            with self._isolation.of("measuring its speed", attempt.id.run):
                training = self._training(attempt)
                place = place_of(attempt.slots, self._nodes)
                if training and training.obstacle:
                    self._store.attempts.set_workers_reason(attempt, training.obstacle)
                if training and place and training.demand.gpu == 1:
                    self._measure(attempt, training, place)
                    if len(training.sizes) > 1:
                        elastic[attempt.id.run] = self._elastic(attempt, training, place)
        return elastic

    def after_a_fault(self, attempt: OpenAttempt, ending: Ending) -> Ending:
        """A size that the scheduler chose neither fails a run, nor changes its settings, nor costs a retry.

        If the fault was not the size's, it comes again at the least size, and is handled there.
        """
        if not (attempt.borrowed_gpus and attempt.is_current and ending.outcome in _FAULTS):
            return ending
        if ending.unusable_gpu or (ending.detail or "").startswith(DIVERGED):
            return ending
        is_a_loss = ending.outcome is Outcome.LOST and not (ending.is_step_fault or ending.has_hung)
        if is_a_loss and self._step_seconds(attempt):  # It had trained well, so its size is not to blame.
            return ending
        self._shun(attempt, attempt.slots, ending)
        detail = f"its gang of {len(attempt.slots)} failed, so it goes on with fewer workers: {ending.detail}"
        return Ending(Outcome.INTERRUPTED, detail)

    def after_a_failed_start(self, attempt: OpenAttempt, slots: Sequence[Slot], ending: Ending) -> None:
        """The gang that the run was to grow into did not form. The attempt has trained on meanwhile."""
        with self._store.transaction():
            self._shun(attempt, slots, ending)
            self._store.attempts.call_off_resize(attempt.id)
            message = f"it stays on {len(attempt.slots)}, because a gang of {len(slots)} did not form"
            self._store.history.add_event(attempt.id.run, "workers", f"{message}: {ending.detail}")

    def _shun(self, attempt: OpenAttempt, slots: Sequence[Slot], ending: Ending) -> None:
        training = self._training(attempt)
        place = place_of(slots, self._nodes)
        if training and place:
            # One member's model or code must not keep the runs of others from growing.
            is_the_machines = ending.outcome is Outcome.LOST and not (
                ending.is_step_fault or training.has_own_code
            )
            self._store.gangs.note_fault(None if is_the_machines else training.shape, place, len(slots))

    def _training(self, attempt: OpenAttempt) -> _Training | None:
        key = (attempt.id, attempt.has_begun)
        if key not in self._trainings:
            run_id = attempt.id.run
            self._trainings[key] = None
            if self._store.runs.kind(run_id) == TRAINING:
                self._trainings[key] = _training_of(
                    spec_of(self._store, run_id), self._store.runs.demand(run_id)
                )
        return self._trainings[key]

    def _measure(self, attempt: OpenAttempt, training: _Training, place: Place) -> None:
        """Runs with a fixed number of workers are measured too. Only they show whether crossing pays."""
        now = time.monotonic()
        if not attempt.has_begun or now < self._measured_at.get(attempt.id, 0.0) + MEASURING_SECONDS:
            return
        self._measured_at[attempt.id] = now
        step_seconds = self._step_seconds(attempt)
        if step_seconds:
            self._store.gangs.note_speed(training.shape, place, len(attempt.slots), step_seconds)

    def _step_seconds(self, attempt: OpenAttempt) -> float | None:
        """None until the attempt has taken enough steps to tell."""
        timed = self._store.attempts.newest_step_seconds(attempt.id, MOST_RECORDS + 1)
        if len(timed) <= LEAST_RECORDS or timed[0][0] - timed[-1][0] < LEAST_STEPS:
            return None
        return median(seconds for _, seconds in timed[:-1])

    def _elastic(self, attempt: OpenAttempt, training: _Training, place: Place) -> Elastic:
        least = training.sizes[0]
        size = len(attempt.slots)
        now = time.time()
        step_seconds = defaultdict[Place, dict[int, float]](dict)
        for speed in self._store.gangs.speeds(training.shape):
            # All others are held against the least size, and no run would cross machines to measure again.
            is_kept = speed.workers == least or len(speed.place.hosts) > 1
            if is_kept or now < speed.at + SPEED_SECONDS:
                step_seconds[speed.place][speed.workers] = speed.step_seconds
        failed_sizes: dict[Place, int] = {}
        for failed in self._store.gangs.faults(training.shape):
            shunned_seconds = SHUNNED_SECONDS[min(failed.faults, len(SHUNNED_SECONDS)) - 1]
            has_it_now = failed.place == place and failed.workers <= size
            if now < failed.last_at + shunned_seconds and not has_it_now:
                failed_sizes[failed.place] = min(
                    failed.workers, failed_sizes.get(failed.place, failed.workers)
                )
        own_place = place_of(attempt.slots[:least], self._nodes) or place
        is_measured = size in step_seconds.get(place, {}) and least in step_seconds.get(own_place, {})
        return Elastic(
            demand=training.demand,
            sizes=training.sizes,
            batch_size=training.batch_size,
            sized_at=attempt.started_at,
            has_shrunk=(attempt.resized_from or 0) >= size,
            is_measured=attempt.has_begun and is_measured,
            borrowed=attempt.slots[least:],
            next_borrowed=None if attempt.next_slots is None else attempt.next_slots[least:],
            step_seconds=dict(step_seconds),
            failed_sizes=failed_sizes,
        )
