"""Scores the validation or the test data, as a whole and source by source."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from raytrain.data.scoring import ValidationSet
from raytrain.metrics import Record, of_source
from raytrain.training.learner import Learner
from raytrain.training.team import Team


def score(
    kind: Literal["val", "test"],
    learner: Learner,
    sets: Sequence[ValidationSet],
    team: Team,
    advance: Callable[[], None],
) -> Record:
    if not sets:
        return {}
    nats = team.sum([learner.summed_loss(each.sequences[team.rank :: team.size], advance) for each in sets])
    record = _scores(kind, sets, sum(nats))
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
