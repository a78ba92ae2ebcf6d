"""What runs have made."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from raytrain.client.answers import Answer
from raytrain.client.base import Base
from raytrain.client.downloads import unpack_into
from raytrain.types.runs import Checkpoints, Quantization, Run
from raytrain.utils import hub
from raytrain.utils.scratch import scratch_folder


class Models(Base):
    def checkpoints(self, run: str) -> Checkpoints:
        return self._call(Checkpoints, "GET", self._path(run, "checkpoints"))

    def export(
        self,
        run: str,
        folder: str | os.PathLike[str],
        *,
        step: int | Literal["best"] | None = None,
        adapter: bool = False,
        overwrite: bool = False,
        gguf: Quantization | None = None,
    ) -> int:
        """Write a checkpoint, by default the newest, for `transformers` or as GGUF. It returns the step."""
        path = self._path(run, "model")
        with self._connection.open("GET", path, step=step, adapter=adapter, gguf=gguf) as response:
            unpack_into(response, Path(folder), overwrite=overwrite)
            return int(response.headers["Raytrain-Step"])

    def chat(
        self,
        run: str,
        messages: Sequence[Mapping[str, str]],
        *,
        step: int | Literal["best"] | None = None,
        tokens: int = 256,
        temperature: float = 0.8,
        seed: int | None = None,
    ) -> Answer:
        """The service's answer to messages, each with a `role` and a `content`."""
        body = {"model": self.show(run).id + ("" if step is None else f"@{step}"), "messages": messages}
        settings = {"max_tokens": tokens, "temperature": temperature, "seed": seed}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return Answer(self._connection.open("POST", "/chat/completions", body | settings | streamed))

    def fetch_files(self, run: str, folder: str | os.PathLike[str]) -> list[Path]:
        """Its TensorBoard events and profiler traces."""
        with self._connection.open("GET", self._path(run, "files")) as response:
            return unpack_into(response, Path(folder), overwrite=True)

    def publish(
        self,
        run: str,
        repo: str,
        *,
        private: bool = False,
        token: str | None = None,
        gguf: Quantization | None = None,
    ) -> Run:
        """The model passes through this machine, so that the Hub token does not leave it."""
        hub.check_repo(repo)
        token, path = token or hub.own_token(), self._path(run, "publication")
        with scratch_folder() as folder:
            with self._connection.open("GET", path, gguf=gguf) as response:
                unpack_into(response, folder, overwrite=True)
                step = int(response.headers["Raytrain-Step"])
            url = hub.upload(folder, repo, token, private=private)
        return self._call(Run, "PUT", path, {"url": url, "step": step})
