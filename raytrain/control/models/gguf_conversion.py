"""Converts an export to GGUF. As a program, it takes the arguments of `convert`."""

import sys
from contextlib import suppress
from pathlib import Path

from raytrain.artifacts.gguf_file import write_gguf
from raytrain.data.sources.pieces import Message
from raytrain.data.tokenizers.chat import template_in
from raytrain.errors import BadInput, DataError

REFUSED = 2  # the program's exit code
_SYSTEM: Message = {"role": "system", "content": "Be brief."}
_TURNS: list[Message] = [
    {"role": "user", "content": "Who is there?"},
    {"role": "assistant", "content": "Only me."},
    {"role": "user", "content": "And now?"},
]


def convert(folder: Path, target: Path, quantization: str, name: str) -> None:
    write_gguf(folder, target, quantization, name, _sample_chats(folder))


def _sample_chats(folder: Path) -> list[str]:
    """Renders a few chats as training does. llama.cpp must give them the same ids."""
    template = template_in(folder)
    if not template:
        return []
    chats = [template.render(turns, invites_answer=True) for turns in (_TURNS[:1], _TURNS)]
    with suppress(DataError):  # Some templates take no system message.
        chats.append(template.render([_SYSTEM, *_TURNS], invites_answer=True))
    return chats


if __name__ == "__main__":
    try:
        convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4])
    except BadInput as refusal:
        print(refusal, file=sys.stderr)
        sys.exit(REFUSED)
