"""A worker's way to the trials that the service keeps."""

import platform

from raytrain.runtime.actors import ServiceActor
from raytrain.runtime.cluster.gpus import card_and_driver
from raytrain.store.attempts import AttemptId
from raytrain.training.devices import processor_name
from raytrain.types.fast_paths import ProofTerms, Trial


class StoredProofs:
    def __init__(
        self, recorder: ServiceActor, attempt: AttemptId, terms: ProofTerms, gpu: int | None, room_bytes: int
    ) -> None:
        self._recorder, self._attempt, self.terms, self.room_bytes = recorder, attempt, terms, room_bytes
        self.card, self.driver = (
            (processor_name(), platform.release()) if gpu is None else card_and_driver(gpu)
        )

    def claim(self, key: str) -> list[Trial] | None:
        trials: list[Trial] | None = self._recorder.call("claim_proof", self._attempt, key)
        return trials

    def note(self, key: str, trial: Trial) -> None:
        self._recorder.call("note_trial", self._attempt, key, trial)
