"""From files to documents: YAML in any of its looser spellings, or a GPT-NeoX command line."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raytrain.errors import BadInput
from raytrain.importers.text import printable
from raytrain.spec.yaml_text import MAX_DEPTH, MAX_VALUES

MAX_FILE_BYTES = 256 * 1024
MAX_EXPANDED_CHARACTERS = 16 * MAX_FILE_BYTES

_CONFIG_FLAG = re.compile(r"--(megatron|deepspeed)[_-]config\b")
_FLAG = re.compile(r"""(?<![^\s"'])--([A-Za-z][\w-]*)[\s=\\"',]*""")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


@dataclass(frozen=True)
class Pair:
    name: str
    value: Any
    place: str


@dataclass(frozen=True)
class Pairs:
    """A mapping as it was written, so that a repeated key is still there twice."""

    pairs: list[Pair]


def read_documents(path: Path) -> list[Pairs]:
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise BadInput(f"{name}: a config is {MAX_FILE_BYTES // 1024} KiB at most")
        text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"{name}: cannot read the config: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{name}: not UTF-8 text: save the file as UTF-8") from None
    uncommented = re.sub(r"(?m)(?:^|(?<=\s))#.*", "", text)
    if _CONFIG_FLAG.search(uncommented):
        return list(_command_line(uncommented, name))
    return _YamlReader(name).read(_without_tabs(text, uncommented.lstrip().startswith("{")))


def _without_tabs(text: str, is_braced: bool) -> str:
    """Without braces a tab in the indentation is ambiguous, so it stays and is refused."""
    kept = r'"[^"\n]*"' if is_braced else r'"[^"\n]*"|^[ \t]++(?=[^\s#])'
    return re.sub(f"(?m)({kept})|\t", lambda match: match[1] or " ", text)


def _command_line(text: str, file: str) -> Iterator[Pairs]:
    _, *parts = _FLAG.split(text)
    for flag, value in zip(parts[::2], parts[1::2], strict=True):
        place = f"{file} --{flag}"
        if _CONFIG_FLAG.fullmatch(f"--{flag}"):
            yield from _YamlReader(place, has_lines=False).read(_json_argument(value, place))
        else:
            yield Pairs([Pair(flag, re.split(r"""[\s\\"']""", value)[0] or True, place)])


def _json_argument(argument: str, place: str) -> str:
    """Base64 may be wrapped over lines, and whatever follows the JSON belongs to the shell."""
    try:
        if not argument.startswith("{"):
            letters = re.split(r"[^A-Za-z0-9+/_-]", re.sub(r"""[\s\\"']""", "", argument))[0]
            argument = base64.urlsafe_b64decode(letters + "A" * (-len(letters) % 4)).decode(errors="replace")
        return argument[: json.JSONDecoder().raw_decode(argument)[1]]
    except (ValueError, RecursionError):
        raise BadInput(f"{place}: expected JSON in base64. Was the whole command copied?") from None


def _whole_characters(text: str) -> str:
    """JSON writes an emoji as two escapes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


class _YamlReader:
    def __init__(self, file: str, has_lines: bool = True) -> None:
        self.file = file
        self.has_lines = has_lines
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.composer.warn_double_anchors = False
        self.values = self.characters = 0

    def read(self, text: str) -> list[Pairs]:
        try:
            roots = [self._value(root, ()) for root in self.yaml.compose_all(text)]
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = ", ".join(part for part in (error.context, error.problem) if part)
            raise self._refusal(mark.line if mark else 0, f"not valid YAML: {cause}") from None
        except RecursionError:
            raise self._refusal(0, f"nested deeper than {MAX_DEPTH} levels") from None
        except (YAMLError, ValueError, OverflowError, AssertionError) as error:
            raise self._refusal(0, "not valid YAML: " + str(error).partition("\n")[0]) from None
        documents = [root for root in roots if root is not None]
        if not documents or not all(isinstance(each, Pairs) for each in documents):
            raise self._refusal(0, "expected the keys and values of a GPT-NeoX or nanotron config")
        return documents

    def _value(self, node: Node, key: tuple[str, ...]) -> Any:
        self._count(node, key)
        if isinstance(node, MappingNode):
            return self._mapping(node, key)
        if isinstance(node, SequenceNode):
            return [self._value(item, (*key, "")) for item in node.value]
        if node.tag not in _PLAIN_TAGS:
            return None if node.value == "None" else _whole_characters(node.value)
        try:
            if len(node.value) <= 100:
                return self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            pass
        return _whole_characters(node.value)  # a key that needs a number will say so

    def _mapping(self, node: MappingNode, key: tuple[str, ...]) -> Pairs:
        own: list[Pair] = []
        merged: dict[str, Pair] = {}
        for name, inner in node.value:
            if not isinstance(name, ScalarNode):
                raise self._refusal(name.start_mark.line, "a key must be plain text")
            value = self._value(inner, (*key, name.value))
            bases = value if isinstance(value, list) else [value]
            if name.value == "<<" and all(isinstance(base, Pairs) for base in bases):
                merged |= {pair.name: pair for base in reversed(bases) for pair in base.pairs}
            else:
                own.append(Pair(_whole_characters(name.value), value, self._place(name.start_mark.line)))
        names = {pair.name for pair in own}
        return Pairs([pair for pair in merged.values() if pair.name not in names] + own)

    def _count(self, node: Node, key: tuple[str, ...]) -> None:
        self.values += 1
        self.characters += sum(map(len, key)) + len(node.value)
        if len(key) > MAX_DEPTH:
            raise self._refusal(node.start_mark.line, f"nested deeper than {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_CHARACTERS:
            raise self._refusal(node.start_mark.line, "too large once its aliases are expanded")

    def _place(self, line_index: int) -> str:
        return f"{self.file}:{line_index + 1}" if self.has_lines else self.file

    def _refusal(self, line_index: int, message: str) -> BadInput:
        return BadInput(f"{self._place(line_index)}: {printable(message)}")
