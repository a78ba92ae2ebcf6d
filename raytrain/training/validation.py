"""Scores the validation or the test data, as a whole and source by source."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Literal

from raytrain.data.loading.scoring import ValidationSet
from raytrain.metrics import Record, of_source, rounded
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner


def score(
    kind: Literal["val", "test"],
    learner: Learner,
    sets: Sequence[ValidationSet],
    process_group: ProcessGroup,
    heartbeat: Callable[[], None],
) -> Record:
    if not sets:
        return {}
    began, rank, size = time.perf_counter(), process_group.rank, process_group.size
    sums = process_group.sum(
        [n for each in sets for n in learner.validation_sums(each.sequences[rank::size], heartbeat)]
    )
    nats, targets = sums[::3], sum(each.targets for each in sets)
    record = _scores(kind, sets, sum(nats))
    if kind == "val":
        record["val_accuracy"], record["val_entropy"] = sum(sums[1::3]) / targets, sum(sums[2::3]) / targets
        record["val_tokens_per_second"] = rounded(targets / (time.perf_counter() - began))
    if len(sets) > 1:
        for each, total in zip(sets, nats, strict=True):
            record |= {
                of_source(name, each.name): value for name, value in _scores(kind, [each], total).items()
            }
    return record


def _scores(kind: str, sets: Sequence[ValidationSet], nats: float) -> Record:
    record: Record = {f"{kind}_loss": nats / sum(each.targets for each in sets)}
    if all(each.text_bytes for each in sets):
        record[f"{kind}_bpb"] = nats / math.log(2) / sum(each.text_bytes for each in sets)
    return record
