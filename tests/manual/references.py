"""Makes the manual's reference tables from the code: `make docs`."""

import json
import re
from pathlib import Path

from raytrain.metrics import OF_A_RUN, OF_A_WORKER
from raytrain.spec import Spec
from raytrain.spec.presets import PRESETS
from raytrain.spec.traits import keys_of
from tests.support.catalogue import arguments_of, commands, families, options_of

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"(<!-- made from the code: (\w+) ?(.*) -->\n)(?s:.*?)(<!-- end -->)")
_SHARED_OPTIONS = {"as_json", "everything", "state"}


def _table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([" ".join(str(cell).split()).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _default_of(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, ""):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def spec_keys(*section):
    """Without a section, the keys at the top that are none. A source's keys are those of data.sources."""
    keys, prefix = keys_of(Spec), tuple(section[0].split(".")) if section else ()
    lists = {("data", "sources"), ("data", "validation"), ("data", "test"), ("eval", "tasks")} - {prefix}
    sections = {key[:1] for key in keys if len(key) > 1}
    rows = []
    for key, field in keys.items():
        is_inside = key[: len(prefix)] == prefix != key and (len(key) < 3 or key[:2] not in lists)
        is_inside = is_inside and "decontaminate" not in key[:-1]  # Its items are tasks.
        if prefix == ("eval", "tasks") and ("data", "sources", *key[2:]) in keys:
            continue  # A task shares these with a source.
        if is_inside if prefix else key[:1] not in sections:
            assert field.description, f"{key} needs a docstring"
            meaning, _, told = " ".join(field.description.split()).partition(" Default: ")
            rows.append(
                [f"`{'.'.join(key[len(prefix) :])}`", told.rstrip(".") or _default_of(field), meaning]
            )
    return _table(["key", "default", "meaning"], rows)


def presets():
    columns = ("layers", "hidden", "heads", "ffn", "vocab", "seq_len", "batch_size", "lr", "init")
    rows = [[f"`{name}`", *(f"{getattr(each, c):,}" for c in columns)] for name, each in PRESETS.items()]
    return _table(["preset", *columns], rows)


def command_rows(*names):
    """`cache` stands for its subcommands. The options that many commands share are left to the text."""
    rows = []
    for name, command in (
        (n, c) for wanted in names for n, c in commands().items() if n.split()[0] == wanted
    ):
        options = options_of(command)
        takes_a_filter = {"state", "everything"} <= {option.name for option in options}
        left_out = _SHARED_OPTIONS | {"user", "name"} if takes_a_filter else {"as_json"}
        usage = " ".join([name, *(each.metavar for each in arguments_of(command))])
        rows.append([f"**`{usage}`**", command.help])
        for option in (each for each in options if each.name not in left_out):
            assert option.help, f"{name} {option.opts} needs a help text"
            default = f" Default: {option.default}." if option.default and not option.is_flag else ""
            rows.append(
                [
                    ", ".join(f"`{flag}`" for flag in option.opts + option.secondary_opts),
                    option.help + default,
                ]
            )
    return _table(["command or option", "does"], rows).replace("*", "\\*").replace("\\*\\*", "**")


def metrics(whose):
    rows = [
        [f"`{each.name}`", each.unit, each.origin, each.meaning, f"`{each.series}`"]
        for each in {"run": OF_A_RUN, "worker": OF_A_WORKER}[whose]
    ]
    return _table(["name", "unit", "origin", "meaning", f"after `raytrain_{whose}_`"], rows)


def cluster_series():
    rows = [
        [f"`{name.removeprefix('raytrain_')}`", kind, ", ".join(f"`{label}`" for label in labels), meaning]
        for name, kind, labels, meaning in families()
        if "run" not in labels
    ]
    return _table(["after `raytrain_`", "type", "labels", "meaning"], rows)


_MAKERS = {"keys": spec_keys, "commands": command_rows} | {
    maker.__name__: maker for maker in (presets, metrics, cluster_series)
}


def refreshed(text):
    return _BLOCK.sub(lambda match: match[1] + _MAKERS[match[2]](*match[3].split()) + match[4], text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text()))
