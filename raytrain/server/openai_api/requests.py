"""What OpenAI's clients send. Of the fields that raytrain lacks, those that ask for nothing are taken."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from raytrain.server.schemas import Body
from raytrain.spec.values import Text
from raytrain.types.inference import MAX_NEW_TOKENS, MAX_PROMPT_CHARS, Question
from raytrain.utils.formatting import storable

DEFAULT_TOKENS = 256
MAX_PROMPTS = 256
MAX_STOPS = 64
MAX_ALTERNATIVES = 20
# They tell a provider how to bill, cache or file a request, and change no answer.
_LABELS = ("metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier")
# Settings that raytrain lacks, each with the value that turns it off.
_TURNED_OFF: dict[str, Any] = {
    "best_of": 1,
    "suffix": "",
    "store": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "repetition_penalty": 1,
    "min_p": 0,
}

Words = Annotated[str, Field(max_length=MAX_PROMPT_CHARS), AfterValidator(storable)]
Ids = Annotated[
    list[Annotated[StrictInt, Field(ge=0, lt=2**32)]], Field(min_length=1, max_length=MAX_PROMPT_CHARS)
]
Several = Field(min_length=1, max_length=MAX_PROMPTS)
Tokens = Annotated[int, Field(ge=0)]
Stop = Annotated[str, Field(max_length=100), AfterValidator(storable)]
Zero = Annotated[float, Field(ge=0, le=0)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class OpenAiBody(Body):
    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        asking = {}
        for name, value in values.items():
            is_idle = value is None or (
                name not in cls.model_fields and (name in _LABELS or value in ([], {}))
            )
            if is_idle or (name in _TURNED_OFF and value == _TURNED_OFF[name]):
                continue
            if name not in cls.model_fields:
                raise ValueError(f"raytrain does not support {storable(name[:100])}: leave it out")
            asking[name] = value
        return asking


class StreamOptions(OpenAiBody):
    include_usage: bool = False
    include_obfuscation: bool = False  # It is only padding.


class Generation(OpenAiBody):
    """Settings that raytrain lacks are taken only with the value that turns them off."""

    model: Text  # RUN, RUN@STEP or RUN@best
    max_tokens: Tokens | None = None  # More than the limit is cut to it.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    frequency_penalty: Zero | None = None
    presence_penalty: Zero | None = None
    user: Words | None = None  # a client's label, which asks for nothing

    def _question(self, prompt: str | list[dict[str, Any]], **more: Any) -> Question:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Question(
            prompt=prompt,
            tokens=DEFAULT_TOKENS if self.max_tokens is None else min(self.max_tokens, MAX_NEW_TOKENS),
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            seed=self.seed,
            stops=[stop for stop in stops if stop],
            **more,
        )


class Completion(Generation):
    prompt: Words | Ids | Annotated[list[Words], Several] | Annotated[list[Ids], Several] = ""
    echo: Literal[False, True] | None = None
    logprobs: Annotated[StrictInt, Field(ge=0, le=MAX_ALTERNATIVES)] | Literal[False] | None = None

    def questions(self) -> list[Question]:
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and not isinstance(self.prompt[0], int):
            prompts = self.prompt
        options = {"echo": bool(self.echo), "logprobs": None if self.logprobs is False else self.logprobs}
        return [
            self._question(each, **options)
            if isinstance(each, str)
            else self._question("", ids=each, **options)
            for each in prompts
        ]


def _joined(content: Any) -> Any:
    """A message may come as a list of parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("these models take only text")
    return "".join(part["text"] for part in content)


class Message(OpenAiBody):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Words, BeforeValidator(_joined, json_schema_input_type=Words | list[dict[str, Any]])]
    name: Words | None = None  # It reaches the chat template, and most templates ignore it.

    def for_a_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


def _require_no_call(choice: Any) -> Any:
    is_optional = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
    if is_optional and isinstance(choice.get("allowed_tools"), dict):
        choice = choice["allowed_tools"].get("mode")
    if choice not in ("none", "auto"):
        raise ValueError(
            'these models call no tools, so a request may offer some, but require none: use "auto"'
        )
    return choice


ToolChoice = Annotated[str | dict[str, Any], AfterValidator(_require_no_call)]


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=1000)]
    max_completion_tokens: Tokens | None = None
    logprobs: Literal[False, True] | None = None
    top_logprobs: Alternatives | None = None
    # Tools that are only offered are not shown to the model, which answers in plain text.
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: ToolChoice | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(len(each.content) for each in self.messages) > MAX_PROMPT_CHARS:
            raise ValueError(f"a chat has {MAX_PROMPT_CHARS:,} characters at most")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def questions(self) -> list[Question]:
        messages = [message.for_a_template() for message in self.messages]
        return [self._question(messages, logprobs=(self.top_logprobs or 0) if self.logprobs else None)]
