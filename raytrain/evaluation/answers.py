"""From a model's written answers to a task's score, which keeps each of them to be read."""

import io
from collections.abc import Sequence

import msgspec
import numpy as np

from raytrain.evaluation.judging import judge
from raytrain.evaluation.measures import ItemValues, interval_of, packed
from raytrain.evaluation.prompts import Requests, Written
from raytrain.evaluation.tasks import LoadedTask, writing_of
from raytrain.types.scores import EXACT_MATCH, Measured, PinnedTask, Score, WrittenAnswer

_ANSWERS = "answers"  # among a score's arrays: their JSON, as bytes


def measure_answers(
    task: LoadedTask, pinned: PinnedTask, requests: Requests, written: Sequence[Written]
) -> Measured:
    writing = writing_of(task)
    names = list(writing.rules[0].checks)
    verdicts: dict[str, list[bool]] = {name: [] for name in names}
    answers = []
    for number, (prompt, own) in enumerate(zip(writing.prompts, written, strict=True), start=1):
        checks = writing.rules[prompt.rules].checks
        judged = {name: judge(checks[name], own.text, prompt.answers) for name in names}
        for name in names:
            verdicts[name].append(judged[name][1])
        taken, is_right = judged[EXACT_MATCH]
        answers.append(
            WrittenAnswer(number, prompt.question, prompt.answers, own.text, taken, is_right, own.is_cut_off)
        )
    weights = np.array([item.weight for item in task.items])
    samples = {name: ItemValues(np.array(verdicts[name], float), weights) for name in names}
    is_finite = all(own.is_finite for own in written)
    intervals = {name: interval_of(name, sample) for name, sample in samples.items()}
    score = Score(
        task=pinned.name,
        label=pinned.label,
        count=len(answers),
        truncated=requests.truncated,
        metrics={name: sample.mean if is_finite else None for name, sample in samples.items()},
        intervals={name: interval for name, interval in intervals.items() if interval and is_finite},
        chance=dict.fromkeys(names, 0.0),
        asked_as="chat" if requests.as_chat else "text",
        cut_off=sum(own.is_cut_off for own in written),
    )
    encoded = np.frombuffer(msgspec.json.encode(answers), np.uint8)
    return Measured(score, packed(samples if is_finite else {}, **{_ANSWERS: encoded}))


def answers_in(measured: Measured) -> list[WrittenAnswer]:
    content = np.load(io.BytesIO(measured.items))[_ANSWERS].tobytes()
    return msgspec.json.decode(content, type=list[WrittenAnswer])
