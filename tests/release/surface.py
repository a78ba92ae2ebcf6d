"""The public surface, as one line for each promise. `make docs` adds the new ones to surface.txt."""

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
from raytrain.spec.keys import keys_of
from raytrain.spec.presets import PRESETS
from tests.release.printed import printed_fields
from tests.support.catalogue import arguments_of, commands, families, options_of

SNAPSHOT = Path(__file__).with_name("surface.txt")


def _forms(schema):
    """Each form that a JSON Schema allows, so that allowing one more breaks no promise."""
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if others := schema.get("anyOf") or schema.get("oneOf"):
        return [form for other in others for form in _forms(other)]
    if "enum" in schema or "const" in schema:
        return [json.dumps(value) for value in schema.get("enum") or [schema["const"]]]
    if "items" in schema:
        return [f"[{form}]" for form in _forms(schema["items"])]
    return [schema.get("type", "any")]


def _records(kind, schemas, inputs):
    for name, schema in schemas.items():
        if "properties" not in schema:
            yield from (f"{kind} {name} may be {form}" for form in _forms(schema))
        elif name in inputs:
            yield f"{kind} {name} requires {sorted(schema.get('required', []))}"
        for field, inner in schema.get("properties", {}).items():
            if name in inputs:
                yield from (f"{kind} {name}.{field} takes {form}" for form in _forms(inner))
            else:
                yield f"{kind} {name}.{field} gives {' or '.join(_forms(inner))}"


def _spec():
    schema = Spec.model_json_schema()
    sections = {"Spec": schema, **schema["$defs"]}
    yield from _records("spec", sections, sections)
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
        (home := Home(Path(folder))).create()
        document = create_app(home).openapi()
    bodies = set()
    for path, method, operation in (
        (p, *each) for p, all_ in document["paths"].items() for each in all_.items()
    ):
        route, parameters = f"route {method.upper()} {path}", operation.get("parameters", [])
        yield f"{route} requires {sorted(each['name'] for each in parameters if each['required'])}"
        yield from (f"{route} takes {each['name']} in the {each['in']}" for each in parameters)
        for content in operation.get("requestBody", {}).get("content", {}).values():
            bodies.update(forms := _forms(content["schema"]))
            yield from (f"{route} takes {form}" for form in forms)
        for status, response in operation["responses"].items():
            schema = response.get("content", {}).get("application/json", {}).get("schema", {})
            if status != "default":
                yield f"{route} gives {status} {' or '.join(_forms(schema))}"
    yield from _records("json", document["components"]["schemas"], bodies | {"NewMember"})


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
    yield f"python {name} gives " + re.sub(r"(\w+\.)+", "", gives)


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
    return {*_spec(), *_commands(), *printed_fields(), *_routes(), *_metrics(), *_python()}


def promised():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | current())))
