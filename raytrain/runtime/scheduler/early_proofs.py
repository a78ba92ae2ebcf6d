"""Has an idle worker prove a run's fast paths on a free GPU, while the run's data is being prepared."""

import time
from collections.abc import Sequence

from raytrain.control.assignments import EarlyProof
from raytrain.control.fitting import fast_paths
from raytrain.control.isolation import Isolation
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.runtime.cluster.machines import Machine
from raytrain.runtime.cluster.view import describe_slots
from raytrain.runtime.scheduler.pool import WarmPool
from raytrain.scheduling.plan import plan
from raytrain.spec import parse_spec
from raytrain.spec.step_plans import shape_of
from raytrain.store import Store
from raytrain.store.queue import Scheduled
from raytrain.types.runs import Slot

PREPARING_SECONDS = 1.0  # A run whose tokens are cached is queued sooner, and makes its own proof.


class EarlyProofs:
    def __init__(self, store: Store, pool: WarmPool, isolation: Isolation) -> None:
        self._store = store
        self._pool = pool
        self._isolation = isolation
        self._last_run: str | None = None

    def offer(self, machines: Sequence[Machine]) -> None:
        """Call it only while no run waits. It is for the run that has been preparing longest."""
        run = self._store.queue.longest_preparing()
        if run and run.id != self._last_run and time.time() > run.queued_at + PREPARING_SECONDS:
            with self._isolation.of("proving its fast paths early", run.id):
                self._offer(run, machines)

    def _offer(self, run: Scheduled, machines: Sequence[Machine]) -> None:
        store = self._store
        size = fast_paths.size_for_an_early_proof(store, run.id)
        if not size:
            return
        slot = self._free_slot(run._replace(demand=size.demand), machines)
        if not slot:
            return
        self._last_run = run.id
        spec = parse_spec(size.spec)
        terms = fast_paths.terms_of(store, run.id, spec, slot)
        if terms:
            self._pool.prove_early(EarlyProof(size.spec, slot, terms, shape_of(spec, slot.cpus)))
            where = describe_slots([slot], machines)
            store.history.add_event(run.id, "proof", f"its fast paths are tried on {where}, which is free")

    def _free_slot(self, run: Scheduled, machines: Sequence[Machine]) -> Slot | None:
        """Where the run would start now, if nothing else runs on that GPU."""
        now = time.time()
        nodes = [machine.node for machine in machines]
        snapshot = snapshot_of(self._store, [run], nodes, frozenset(), now)
        busy = {(slot.node, slot.device) for running in snapshot.running for slot in running.slots}
        slots = [slot for start in plan(snapshot, now).starts for slot in start.slots]
        return next((slot for slot in slots if (slot.node, slot.device) not in busy), None)
