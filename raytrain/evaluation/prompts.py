"""From a task of written answers to the ids that a model goes on from, and back to its answers' text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer

from raytrain.data.tokenizers.chat import ChatTemplate
from raytrain.data.tokenizers.store import leading_ids
from raytrain.errors import BadInput
from raytrain.evaluation.tasks import LoadedTask, Rules, writing_of

DEFAULT_MAX_TOKENS = 256  # lm-eval's
MIN_MAX_TOKENS = 16  # Even a wrong answer to a question of one word is then worth reading.


class Request(NamedTuple):
    ids: list[int]
    max_tokens: int
    stops: tuple[str, ...]


class Written(NamedTuple):
    text: str
    is_cut_off: bool  # by the limit on its tokens
    is_finite: bool  # whether the model's numbers were


@dataclass(frozen=True)
class Requests:
    of_items: list[Request]
    truncated: int  # prompts that lost their start
    as_chat: bool


def template_for(task: LoadedTask, own: ChatTemplate | None, *, knows_chats: bool) -> ChatTemplate | None:
    """Unless the task says otherwise, a model is asked in the way that it has learnt."""
    as_chat = writing_of(task).as_chat
    if as_chat and not own:
        raise BadInput("the task has `chat: true`, and this model has no chat template")
    return own if as_chat or (as_chat is None and knows_chats) else None


def requests_of(
    task: LoadedTask, tokenizer: Tokenizer, template: ChatTemplate | None, first_id: int, positions: int
) -> Requests:
    """`first_id` stands for an empty prompt."""
    writing = writing_of(task)
    window = min(task.context, positions)
    answers = [answer for prompt in writing.prompts for answer in prompt.answers]
    longest = max(len(ids) for ids in _encoded(tokenizer, answers))
    requests = []
    truncated = 0
    for prompt, whole in zip(writing.prompts, _prompt_ids(task, tokenizer, template), strict=True):
        rules = writing.rules[prompt.rules]
        max_tokens, reserved = _room_for_an_answer(rules, longest, window)
        ids = whole[-(window - reserved) :] or [first_id]
        truncated += len(ids) < len(whole)
        stops = tuple(filter(None, rules.chat_stops if template else rules.plain_stops))
        requests.append(Request(ids, min(max_tokens, window + 1 - len(ids)), stops))
    return Requests(requests, truncated, template is not None)


def _prompt_ids(task: LoadedTask, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[list[int]]:
    """A template writes its own BOS token. Plain text begins as a document does in training."""
    if template:
        chats = [prompt.chat or [] for prompt in writing_of(task).prompts]
        return _encoded(tokenizer, [template.render(chat, invites_answer=True) for chat in chats])
    leading = leading_ids(tokenizer)
    encoded = _encoded(tokenizer, [item.requests[0][0] for item in task.items])
    return [ids if ids[: len(leading)] == leading else leading + ids for ids in encoded]


def _encoded(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _room_for_an_answer(rules: Rules, longest: int, window: int) -> tuple[int, int]:
    """Returns the most tokens that are written, and how many of the window no prompt may take."""
    if rules.max_tokens:
        return rules.max_tokens, rules.max_tokens if rules.max_tokens < window else window // 2
    # A text that must equal an answer is wrong once it is much longer than any.
    is_short = all(check.takes_the_whole_text for check in rules.checks.values())
    max_tokens = max(MIN_MAX_TOKENS if is_short else DEFAULT_MAX_TOKENS, 2 * longest)
    return max_tokens, min(longest + 1, window // 2)


def before_any_stop(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text
