"""What the API and the process that generates text say to each other, a JSON line at a time."""

from typing import Any, Literal

from msgspec import Struct

MAX_NEW_TOKENS = 2048
MAX_PROMPT_CHARS = 100_000
MAX_CONTEXT = 2048
MAX_SECONDS = 60.0


class Question(Struct, frozen=True):
    prompt: str | list[dict[str, Any]]  # a text to go on from, or a chat to answer
    tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stops: list[str]
    ids: list[int] | None = None  # in place of the prompt
    echo: bool = False  # The answer begins with the prompt.
    logprobs: int | None = None  # Each token gets its log-probability, and so many alternatives.


class Origin(Struct, frozen=True):
    """A model that is no run's. The process copies it before it loads it."""

    name: str
    source: str  # its folder, or its snapshot in the Hub's cache
    parameters: int
    any_family: bool


class InferenceRequest(Struct, frozen=True):
    model: str  # its digest
    folder: str | None  # if it is not loaded yet
    keep: list[str]  # the other models that stay loaded
    question: Question
    has_code: bool = False  # which is run
    origin: Origin | None = None  # that is to be copied into the folder


class AnswerEnd(Struct, frozen=True):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    truncated_tokens: int  # of the prompt's start, which the model did not see


class ScoredToken(Struct, frozen=True, array_like=True):
    """A log-probability is None if it is not finite."""

    text: str
    offset: int  # in the prompt's text and the answer's, end to end
    logprob: float | None = None
    likeliest: list[tuple[str, float | None]] | None = None  # None for a prompt's first token


class Reply(Struct, frozen=True, omit_defaults=True):
    text: str = ""
    ending: AnswerEnd | None = None
    refusal: str | None = None
    tokens: list[ScoredToken] = []
