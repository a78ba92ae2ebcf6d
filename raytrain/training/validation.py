"""Scores the validation data, as a whole and source by source."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from raytrain.data.feed import PADDING, ValidationSet
from raytrain.metrics import Record, of_source
from raytrain.training.learner import Learner
from raytrain.training.team import Team


def validate(
    learner: Learner, sets: Sequence[ValidationSet], team: Team, advance: Callable[[], None]
) -> Record:
    if not sets:
        return {}
    nats = team.sum([learner.summed_loss(each.sequences[team.rank :: team.size], advance) for each in sets])
    record = _scores(sets, sum(nats))
    if len(sets) > 1:
        for each, total in zip(sets, nats, strict=True):
            record |= {of_source(name, each.name): value for name, value in _scores([each], total).items()}
    return record


def _scores(sets: Sequence[ValidationSet], nats: float) -> Record:
    record: Record = {
        "val_loss": nats / sum(int(np.count_nonzero(s.sequences[:, 1:] != PADDING)) for s in sets)
    }
    if all(each.text_bytes for each in sets):
        record["val_bpb"] = nats / math.log(2) / sum(each.text_bytes for each in sets)
    return record
