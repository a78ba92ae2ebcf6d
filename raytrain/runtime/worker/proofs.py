"""A worker's side of the proofs: that of an attempt, and an early one, made while the worker is idle."""

import platform
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import numpy as np

from raytrain.control.assignments import EarlyProof
from raytrain.data.cache.shards import Ids
from raytrain.data.loading.scoring import ValidationSet
from raytrain.runtime.cluster.gpus import card_and_driver
from raytrain.runtime.recorder import Recorder, connect_to_recorder
from raytrain.runtime.worker.reporting import RankReporter
from raytrain.spec import Spec, cost, parse_spec
from raytrain.store.attempts import AttemptId
from raytrain.training import devices
from raytrain.training.plan import choose_plan
from raytrain.types.fast_paths import ProofTerms, Trial
from raytrain.types.runs import Slot
from raytrain.utils.threads import in_thread

MIN_ROOM_BYTES = 2**28


def room_bytes_of(slot: Slot) -> int:
    """Of its GPU, for a run's tensors."""
    return max(MIN_ROOM_BYTES, slot.gpu_bytes - cost.CUDA_CONTEXT_BYTES) if slot.gpu_bytes else 0


class _Proofs:
    def __init__(self, recorder: Recorder, terms: ProofTerms, slot: Slot) -> None:
        self._recorder = recorder
        self.terms = terms
        self.room_bytes = room_bytes_of(slot)
        if slot.device is not None and slot.gpu_bytes:
            self.card, self.driver = card_and_driver(slot.device)
        else:
            self.card = devices.processor_name()
            self.driver = platform.release()


class AttemptProofs(_Proofs):
    """The trials that the service keeps. One attempt at a time adds to a proof."""

    def __init__(self, recorder: Recorder, attempt: AttemptId, terms: ProofTerms, slot: Slot) -> None:
        super().__init__(recorder, terms, slot)
        self._attempt = attempt

    def claim(self, key: str) -> list[Trial] | None:
        return None if early_prover.is_making(key) else self._recorder.claim_proof(self._attempt, key)

    def note(self, key: str, trial: Trial) -> None:
        self._recorder.note_trial(self._attempt, key, trial)


class _GaveWay(Exception):
    pass


class EarlyProver:
    """Proves the fast paths of a run whose data is still being tokenized. A worker's process has one.

    It holds no grant, so it gives way to any attempt but one that needs the same proof. Whatever it leaves
    undone, the run's own attempt does.
    """

    def __init__(self) -> None:
        self._proving: Future[None] | None = None
        self._must_give_way = threading.Event()
        self._affinity: str | None = None
        self._key: str | None = None

    def start(self, proof: EarlyProof) -> Future[None]:
        self.give_way()
        self._must_give_way.clear()
        self._affinity = proof.affinity
        self._key = None
        self._proving = in_thread(self._prove, proof)
        return self._proving

    def _prove(self, proof: EarlyProof) -> None:
        spec = parse_spec(proof.spec)
        gpu = proof.slot.device if proof.slot.gpu_bytes else None
        device = devices.claim_device(gpu, proof.slot.cpus, spec.train.deterministic)
        proofs = _UnclaimedProofs(connect_to_recorder(), proof.terms, proof.slot)
        with suppress(_GaveWay):
            choose_plan(spec, _RandomBatches(spec), device, _Watcher(self._must_give_way), proofs, Path)

    def note_key(self, key: str) -> None:
        self._key = key

    def give_way(self, unless_of: str | None = None) -> None:
        """Returns once the GPU is free of the proof, unless that is for runs of this affinity."""
        if self._proving and unless_of != self._affinity:
            self._must_give_way.set()
            wait([self._proving])

    def is_making(self, key: str) -> bool:
        """A proof of anything else gives way."""
        if self._key not in (None, key):
            self.give_way()
        return self._proving is not None and not self._proving.done()


early_prover = EarlyProver()


class _UnclaimedProofs(_Proofs):
    def claim(self, key: str) -> list[Trial] | None:
        early_prover.note_key(key)
        return self._recorder.known_trials(key)

    def note(self, key: str, trial: Trial) -> None:
        self._recorder.note_early_trial(key, trial)


class _Watcher(RankReporter):
    def __init__(self, must_give_way: threading.Event) -> None:
        super().__init__()
        self._must_give_way = must_give_way

    def heartbeat(self, step: int | None = None) -> None:
        if self._must_give_way.is_set():
            raise _GaveWay


class _RandomBatches:
    """Ids that are as uneven as those of text."""

    eos_id: int | None = 0
    stop_ids: tuple[int, ...] = ()
    has_examples = False

    def __init__(self, spec: Spec) -> None:
        self._shape = (spec.train.batch_size, spec.train.seq_len + 1)
        self._vocab = spec.model.rows

    def batch(self, step: int) -> Ids:
        ids: Ids = np.random.default_rng(step).zipf(1.2, self._shape) % self._vocab
        return ids

    def is_at_hand(self, step: int) -> bool:
        return True

    def epoch(self, step: int) -> None:
        return None

    def validation(self) -> list[ValidationSet]:
        return []

    def test(self) -> list[ValidationSet]:
        return []
