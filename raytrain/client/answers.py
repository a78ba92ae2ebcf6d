"""A model's answer, as it streams in."""

import json
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse

from raytrain.errors import RaytrainError, ServiceUnreachable


class Answer:
    """Iterating gives its parts. The attributes are whole once that is over."""

    def __init__(self, response: HTTPResponse) -> None:
        self._response = response
        self.text = ""
        self.truncated_tokens = 0
        self.finish_reason: str | None = None

    def __iter__(self) -> Iterator[str]:
        with self._response as lines:
            try:
                for data in (line.removeprefix(b"data: ").strip() for line in lines if line.strip()):
                    if data == b"[DONE]":
                        return
                    if "error" in (event := json.loads(data)):
                        raise RaytrainError(event["error"]["message"])
                    self.truncated_tokens = event.get("usage", {}).get("truncated_tokens", 0)
                    for choice in event["choices"]:
                        part = choice["delta"]["content"] if "delta" in choice else choice["text"]
                        self.text += part
                        self.finish_reason = choice["finish_reason"]
                        yield part
            except (OSError, HTTPException) as error:
                raise ServiceUnreachable(f"the answer broke off: {error}") from None
        raise ServiceUnreachable("the answer broke off")
