"""Records with a chosen and a rejected answer to one prompt, in TRL's, ShareGPT's and Alpaca's forms."""

from collections.abc import Sequence
from typing import Any

from raytrain.data.sources.notes import COLUMN, Note, quoted
from raytrain.data.sources.pieces import Example, Message
from raytrain.data.sources.readers.examples import CHATS, METADATA, ExamplePicker
from raytrain.data.sources.readers.messages import as_list, is_chat, messages_of
from raytrain.data.sources.readers.records import Records, Rows, field, listed, require_text
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

_SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction", *CHATS, "input")
_BESIDE_THE_PROMPT = ("system", "system_prompt", "tools", "functions", "history", "input", "context")
_TIE = Note("the two answers of a pair are equal, or one is empty, so it is left out", "pair")


class PreferencePicker:
    """It brings each side to the form of an example, which `ExamplePicker` then reads."""

    wanted: str | None = None
    chosen: str | None = None

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._examples = ExamplePicker(corpus)

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        return list(names)

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        for number, (record, place) in enumerate(rows):
            _require_both_sides(record, place)
            prompt_name = next((name for name in _PROMPTS if field(record, name)), None)
            if number == 0:
                yield Note(", ".join(filter(None, (prompt_name, *_SIDES))), COLUMN)
            yield from _unused(record, prompt_name)
            pair = self._pair(record, prompt_name, place)
            if isinstance(pair, Example):
                yield pair
            elif self._corpus.skips_ties:
                yield _TIE
            else:
                raise DataError(
                    f"{place}: {pair}, so nothing is preferred. Mend it, or set `dpo.skip_ties: true`"
                )

    def _pair(self, record: dict[str, Any], prompt_name: str | None, place: str) -> Example | str:
        """Returns the fault of a pair that states no preference."""
        answers = [self._answer(field(record, side), f'{place}: "{side}"') for side in _SIDES]
        if answers[0] == answers[1]:
            return "its two answers are equal"
        are_texts = isinstance(answers[0], str)
        if are_texts != isinstance(answers[1], str):
            raise DataError(f"{place}: one answer is a text, and the other a list of messages")

        shared = _shared_start(*answers) if not prompt_name or _are_whole_chats(answers) else None
        if shared is not None:
            answers = [answer[len(shared) :] for answer in answers]
        for side, answer in zip(_SIDES, answers, strict=True):
            if _is_empty(answer):
                return f"its {side} answer is empty"
        if shared is not None and not shared:
            raise DataError(f"{place}: the two sides begin differently, so they have no prompt in common")
        if not are_texts and any(answer[0]["role"] != "assistant" for answer in answers):
            raise DataError(f"{place}: the two sides must be the same up to an answer of the assistant")

        chosen, rejected = (self._side(record, prompt_name, shared, answer, place) for answer in answers)
        if shared and are_texts:
            chosen = chosen._replace(is_verbatim=chosen.is_pair)
            rejected = rejected._replace(is_verbatim=rejected.is_pair)
        return chosen._replace(rejected=rejected)

    def _answer(self, value: Any, place: str) -> Any:
        """A text, or a list of messages."""
        if isinstance(value, dict):  # ShareGPT's is one message.
            value = [value]
        if is_chat(value) or isinstance(value, list):
            return messages_of(value, place, self._corpus)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return str(value) if is_number else require_text(value, place)

    def _side(
        self, record: dict[str, Any], prompt_name: str | None, shared: Any, answer: Any, place: str
    ) -> Example:
        side = {name: field(record, name) for name in _BESIDE_THE_PROMPT if name != prompt_name}
        if shared:
            side |= {"prompt": shared, "completion": answer}
        elif prompt_name in ("instruction", "question"):
            side |= {"instruction": field(record, prompt_name), "output": answer}
        else:
            prompt = field(record, str(prompt_name))
            side |= {"prompt": as_list(prompt) if is_chat(prompt) else prompt, "completion": answer}
        if "prompt" in side:
            for name in ("history", "input", "context"):
                if side.get(name):
                    raise DataError(f'{place}: "{name}" is read only beside an "instruction"')
        side = {name: value for name, value in side.items() if value is not None}
        example = self._examples.example_in(side, place)
        # Earlier answers belong to the prompt, since both sides have them.
        answer_length = 1 if isinstance(answer, str) else len(answer)
        example = example._replace(first_answer=len(example.messages) - answer_length)
        if not example.answers:
            raise DataError(f"{place}: one side has no answer with a weight")
        return example


def _require_both_sides(record: Any, place: str) -> None:
    if not isinstance(record, dict) or any(field(record, side) is None for side in _SIDES):
        columns = listed(list(record)) if isinstance(record, dict) else "none"
        raise DataError(f"{place}: dpo needs `chosen` and `rejected` in each record. It has: {columns}")


def _are_whole_chats(answers: list[Any]) -> bool:
    """Each then repeats the prompt, and a column with the prompt's text adds nothing."""
    return all(isinstance(each, list) and each and each[0]["role"] != "assistant" for each in answers)


def _shared_start(chosen: Any, rejected: Any) -> Any:
    """The prompt of two whole chats, or of two whole texts."""
    count = 0
    while count < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    shared = chosen[:count]
    if not isinstance(shared, str):
        return shared
    # A word is not cut, and takes the space before it along, as tokenizers do.
    rests = (chosen[len(shared) :], rejected[len(shared) :])
    if not all(rest[:1].isspace() or not rest for rest in rests) and " " in shared:
        shared = shared[: shared.rindex(" ")]
    return shared


def _is_empty(answer: str | list[Message]) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in answer)


def _unused(record: dict[str, Any], prompt_name: str | None) -> Records:
    used = {prompt_name, *_SIDES, *_BESIDE_THE_PROMPT}
    for name, value in record.items():
        is_rating = isinstance(value, int | float)  # Data sets keep the scores that decided the pair.
        if name.strip().lower() in used or not value or is_rating or METADATA.fullmatch(name.strip()):
            continue
        yield Note(f"the field {quoted(name)} is not trained on", "record")
