"""YAML 1.2 as plain values, with the line of every key."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from raytrain.errors import Key, dotted

MAX_VALUES, MAX_CHARS = 100_000, 2 * 2**20  # counted after aliases are expanded
MAX_DEPTH = 20


class YamlError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class _JsonConstructor(SafeConstructor):
    """Keeps `2026-01-31` as text: a spec has names, and no dates."""


_JsonConstructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_yaml(text: str) -> tuple[Any, dict[Key, int]]:
    documents = read_documents(text)
    if len(documents) > 1:
        raise YamlError(documents[1][1][()], "expected one YAML document, and a second begins here")
    return documents[0] if documents else (None, {})


def read_documents(text: str) -> list[tuple[Any, dict[Key, int]]]:
    """Those that are not empty. The line of the empty key is a document's first."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _JsonConstructor
    documents: list[tuple[Any, dict[Key, int]]] = []
    values_left = MAX_VALUES
    try:
        for root in list(yaml.compose_all(text)):
            lines: dict[Key, int] = {(): root.start_mark.line + 1}
            _record_lines(root, (), lines)
            values_left -= len(lines) - 1
            if values_left < 0:
                raise YamlError(lines[()], f"more than {MAX_VALUES:,} values once aliases are expanded")
            documents.append((yaml.constructor.construct_document(root), lines))
        return [document for document in documents if document[0] is not None]
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except RecursionError:
        raise YamlError(1, f"nested deeper than {MAX_DEPTH} levels") from None
    except YamlError:
        raise
    except (YAMLError, ValueError, LookupError, AssertionError) as error:
        raise YamlError(1, f"not valid YAML: {str(error).splitlines()[0]}") from None


def write_yaml(values: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(values, stream)
    return stream.getvalue()


def _record_lines(node: Node, key: Key, lines: dict[Key, int]) -> int:
    """Returns the characters of the text under the node."""
    line = node.start_mark.line + 1
    chars = 0
    if len(key) > MAX_DEPTH:
        raise YamlError(line, f"nested deeper than {MAX_DEPTH} levels")
    if len(lines) > MAX_VALUES:
        raise YamlError(line, f"more than {MAX_VALUES:,} values once aliases are expanded")
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            lines[(*key, index)] = item.start_mark.line + 1
            chars += _record_lines(item, (*key, index), lines)
    elif isinstance(node, MappingNode):
        for name, value in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, ScalarNode):
                raise YamlError(line, "a key must be plain text")
            child = (*key, name.value)
            if child in lines:
                raise YamlError(line, f'repeated key "{dotted(child)}": it is also on line {lines[child]}')
            lines[child] = line
            chars += len(name.value) + _record_lines(value, child, lines)
    else:
        chars = len(node.value)
    if chars > MAX_CHARS:
        raise YamlError(line, f"more than {MAX_CHARS // 2**20} MiB of text once aliases are expanded")
    return chars


def _syntax_error(error: MarkedYAMLError, text: str) -> YamlError:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    if "\t" in "".join(text.split("\n")[line - 1 : line]):
        return YamlError(line, "a tab is not allowed here: YAML is indented with spaces")
    for number, content in list(enumerate(text.split("\n"), 1))[max(0, line - 2) : line]:
        if "\xa0" in content:  # it often shows only on the next line
            return YamlError(number, "a no-break space, as copied from a web page: use a plain space")
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    return YamlError(line, f"not valid YAML: {cause}")
