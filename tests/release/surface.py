"""The names that the manual shows, as one line for each promise. `make docs` adds new ones to surface.txt.

A field is named by its path from a spec or a route, since the classes behind them may be renamed freely.
"""

import dataclasses
import inspect
import json
import re
import tempfile
from pathlib import Path

import raytrain
import raytrain.importers
from raytrain.home import Home
from raytrain.metrics import METRICS
from raytrain.server.app import create_app
from raytrain.spec import Spec
from raytrain.spec.presets import PRESETS
from raytrain.spec.traits import keys_of
from tests.release.printed import printed_fields
from tests.support.catalogue import arguments_of, commands, families, options_of

SNAPSHOT = Path(__file__).with_name("surface.txt")


# Only raytrain's own keepers call these.
_INTERNAL_ROUTES = ("/api/v1/runs/{run}/keeper", "/api/v1/keepers/turns")


def _values(schema, definitions, path="", owner=None, parents=()):
    """Each value that a JSON Schema allows, as its path, what it may be, and what identifies that promise.

    A record that stands at several paths has one identity, so that the snapshot lists its fields once.
    """
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in parents:
            yield from _values(definitions[name], definitions, path, owner, (*parents, name))
    elif "anyOf" in schema or "oneOf" in schema:
        for alternative in schema.get("anyOf") or schema["oneOf"]:
            yield from _values(alternative, definitions, path, owner, parents)
    elif "enum" in schema or "const" in schema:
        for value in schema.get("enum") or [schema["const"]]:
            yield path, f"may be {json.dumps(value)}", owner
    elif "items" in schema:
        yield from _values(schema["items"], definitions, f"{path}[]", owner, parents)
    elif "properties" in schema:
        record = parents[-1] if parents else None
        yield path, f"requires {sorted(schema.get('required', []))}", record
        for field, inner in schema["properties"].items():
            yield from _values(inner, definitions, f"{path}.{field}", record and (record, field), parents)
    else:
        yield path, f"may be {schema.get('type', 'any')}", owner


def _fields(place, schema, definitions, is_input):
    for path, fact, owner in _values(schema, definitions):
        if is_input or not fact.startswith("requires"):
            line = " ".join(filter(None, (place, path.lstrip("."), fact)))
            yield line, (owner, fact, is_input) if owner else line


def _spec_keys():
    schema = Spec.model_json_schema()
    return _fields("spec", schema, schema["$defs"], is_input=True)


def _spec_defaults():
    for key, field in keys_of(Spec).items():
        if not (field.is_required() or field.default_factory or field.default is None):
            yield f"spec {'.'.join(key)} defaults to {json.dumps(field.default)}"
    for name, preset in PRESETS.items():
        yield f"preset {name} is {preset.layers} x {preset.hidden}, {preset.heads} heads, ffn {preset.ffn}"


def _commands():
    for name, command in commands().items():
        required = [each.metavar or each.opts[0] for each in command.params if each.required]
        yield f"command {name} requires {required}"
        yield from (
            f"command {name} argument {n} is {a.metavar.strip('[].')}"
            for n, a in enumerate(arguments_of(command), 1)
        )
        for option in options_of(command):
            value = "" if option.is_flag else " VALUE"
            yield from (f"command {name} {flag}{value}" for flag in option.opts + option.secondary_opts)


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        home.create()
        document = create_app(home).openapi()
    for path, operations in sorted(document["paths"].items()):
        for method, operation in operations.items():
            if path not in _INTERNAL_ROUTES:
                yield from _route(
                    f"route {method.upper()} {path}", operation, document["components"]["schemas"]
                )


def _route(route, operation, definitions):
    parameters = operation.get("parameters", [])
    lines = [f"{route} requires {sorted(each['name'] for each in parameters if each['required'])}"]
    lines += [f"{route} takes {each['name']} in the {each['in']}" for each in parameters]
    answers = {status: each for status, each in operation["responses"].items() if status != "default"}
    lines += [f"{route} gives {status}" for status in answers]
    yield from zip(lines, lines, strict=True)
    for content in operation.get("requestBody", {}).get("content", {}).values():
        yield from _fields(f"{route} body", content["schema"], definitions, is_input=True)
    for answer in answers.values():
        schema = answer.get("content", {}).get("application/json", {}).get("schema")
        if schema:
            yield from _fields(f"{route} answer", schema, definitions, is_input=False)


def _metrics():
    yield from (f"metric {name} is in {each.unit or 'no unit'}" for name, each in METRICS.items())
    for name, kind, labels, _ in families():
        yield f"series {name} is a {kind}"
        yield from (f"series {name} has the label {label}" for label in labels)


def _function(name, function):
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    yield f"python {name} requires {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters, 1):
        yield f"python {name} takes {each.name}" + f" as argument {place}" * (each.kind < each.VAR_POSITIONAL)
    gives = inspect.formatannotation(signature.return_annotation)
    unqualified = re.sub(r"(\w+\.)+", "", gives)
    yield f"python {name} gives " + re.sub(
        r"\b(?!None|Path|Iterator|Any|Table)[A-Z]\w+", "record", unqualified
    )


def _python():
    for module in (raytrain, raytrain.importers):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(thing):
                yield from _function(name, thing)
            elif issubclass(thing, Exception):
                yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-2])
            elif dataclasses.is_dataclass(thing):
                yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
    yield from _function("Client", raytrain.Client.__init__)
    for name, member in inspect.getmembers(raytrain.Client):
        if not name.startswith("_"):
            yield from _function(f"Client.{name}", getattr(member, "fget", member))


def current():
    """Every line that holds today, with the identity of its promise."""
    plain = [*_spec_defaults(), *_commands(), *printed_fields(), *_metrics(), *_python()]
    return dict(zip(plain, plain, strict=True)) | dict(_spec_keys()) | dict(_routes())


def promised():
    return set(SNAPSHOT.read_text().splitlines())


def unpromised(lines):
    """One line, the shortest, for each promise that the snapshot lacks."""
    covered = {lines[line] for line in promised() & lines.keys()}
    new = {}
    for line in sorted(lines, key=lambda line: (len(line), line)):
        if lines[line] not in covered:
            new.setdefault(lines[line], line)
    return set(new.values())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | unpromised(current()))))
