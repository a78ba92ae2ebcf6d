"""Scores as text."""

from collections.abc import Sequence

from raytrain.types.scores import Score, Scores, WrittenAnswer, WrittenAnswers, is_share
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, print_table, say, tell

MAX_MODEL_WIDTH = 40


def print_scores(scores: Scores, *, is_one_run: bool = False) -> None:
    """A table for each task. Of a run's own, only the last step of each."""
    for label in dict.fromkeys(each.label for each in scores.results):
        own = [each for each in scores.results if each.label == label]
        _print_task(own[-1:] if is_one_run else own)
    if scores.differences:
        say("\nItem by item, with 95% intervals:")
        say("\n".join(one_line(f"  {each}") for each in scores.differences))


def print_answers(found: WrittenAnswers) -> None:
    _print_task([found.score])
    for answer in found.answers:
        say(f"\nItem {answer.item:,} is {'right' if answer.is_right else 'wrong'}.")
        for name, text in _parts_of(answer):
            say(f"  {name:<9}{_indented(text)}")
    if len(found.answers) < found.total:
        tell(f"note: these are {len(found.answers):,} of {found.total:,}; --limit shows more")


def _parts_of(answer: WrittenAnswer) -> list[tuple[str, str]]:
    parts = [("prompt", answer.prompt), *(("expected", each) for each in answer.expected)]
    parts.append(("cut off" if answer.is_cut_off else "written", answer.written))
    if answer.taken not in (answer.written, answer.written.strip()):
        parts.append(("taken", "(nothing)" if answer.taken is None else answer.taken))
    return parts


def _indented(text: str) -> str:
    return f"\n{' ' * 11}".join(map(one_line, text.strip().split("\n")))


def _print_task(scores: Sequence[Score]) -> None:
    first = scores[0]
    names = list(scores[0].metrics)
    rows = [
        [
            _model(each),
            "-" if each.step is None else f"{each.step:,}",
            *(_with_interval(each, name) for name in names),
        ]
        for each in scores
    ]
    if all(each.chance == first.chance for each in scores):
        rows.append(["chance", "", *(_number(first.chance[name]) for name in names)])
    elif shares := {name: value for name, value in first.chance.items() if is_share(name)}:
        rows.append(["chance", "", *(_number(shares[name]) if name in shares else "" for name in names)])
    title = f"{one_line(first.label)}: {fmt.plural(first.count, 'item')}"
    if first.mean_of:
        title += f", as the mean of {len(first.mean_of):,} files"
    cut = max(each.truncated for each in scores)
    if cut:
        title += f", {'up to ' * (len(scores) > 1)}{cut:,} of them cut from the left"
    print_table(["model", ">step", *(f"~{name} (95%)" for name in names)], rows, title)
    for line in _remarks(scores):
        say(one_line(line))


def _remarks(scores: Sequence[Score]) -> list[str]:
    searched = {each.model: each for each in scores if each.seen_in_training is not None}
    lines = [
        f"{each.seen_in_training:,} of the {each.count:,} items occur in the training text of {_model(each)}."
        for each in searched.values()
        if each.seen_in_training
    ]
    if searched and not lines:
        lines.append("No item occurs in the training text.")
    for note in dict.fromkeys(note for each in scores for note in each.notes):
        models = dict.fromkeys(each.model for each in scores if note in each.notes)
        is_about_all = len(models) == len({each.model for each in scores})
        lines.append(note if is_about_all else f"{', '.join(models)}: {note}")
    return lines


def _model(score: Score) -> str:
    if score.name:
        return f"{score.model} {fmt.shortened(score.name, MAX_MODEL_WIDTH)}"
    return score.model if len(score.model) <= MAX_MODEL_WIDTH else f"…{score.model[1 - MAX_MODEL_WIDTH :]}"


def _with_interval(score: Score, name: str) -> str:
    value = score.metrics[name]
    if value is None:
        return "NaN"
    ends = score.intervals.get(name)
    return _number(value) + (f" ({_number(ends[0])} to {_number(ends[1])})" if ends else "")


def _number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.2f}" if abs(value) < 1e4 else f"{value:.3g}"
