"""`plan`. It needs no service, and asks one that is there for its machines and its runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raytrain.types.status import Outlook
from raytrain.utils import formatting as fmt
from raytrain_cli.commands.specs import check_files, may_name_a_run
from raytrain_cli.commands.stages import each_training_stage, has_stages
from raytrain_cli.connect import client, is_remote, is_service_down
from raytrain_cli.options import Json, Overrides, SpecPath, byte_count
from raytrain_cli.output import print_fields, print_json, print_table, say, tell

if TYPE_CHECKING:
    from raytrain.data.estimate import DataEstimate
    from raytrain.spec import Spec, SpecFile

commands = typer.Typer()


@commands.command()
def plan(
    spec: SpecPath,
    overrides: Overrides = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(help="Plan for GPUs of this size, such as 80GiB. Default: the service's, or 24GiB."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a spec would cost, whether it fits, and all of its defaults."""
    from raytrain.data.estimate import estimate
    from raytrain.spec import load_spec

    if has_stages(spec):
        _plan_stages(spec, overrides or (), gpu_memory, as_json)
        return
    loaded = load_spec(spec, overrides or ())
    if not (_sizes_its_vocabulary(loaded) or is_remote()):
        check_files(loaded)
    with loaded.origins.tracing():
        data = estimate(_with_other_runs(loaded.spec))
    ahead = _outlook(data.spec, gpu_memory)
    if as_json:
        print_json(_described(data, ahead))
    else:
        _print_plan(data, ahead)


def _plan_stages(path: Path, overrides: Sequence[str], gpu_memory: str | None, as_json: bool) -> None:
    from raytrain.data.estimate import estimate

    def look_at(spec: "Spec") -> tuple["Spec", tuple["DataEstimate", Outlook]]:
        data = estimate(spec)
        return data.spec, (data, _outlook(data.spec, gpu_memory))

    plans = dict(each_training_stage(path, overrides, look_at))
    if as_json:
        print_json({name: _described(*planned) for name, planned in plans.items()})
        return
    for planned in plans.values():
        say("---")
        _print_plan(*planned)


def _warnings(data: "DataEstimate", ahead: Outlook) -> list[str]:
    return data.warnings + ahead.troubles + _about_its_end(data.spec, ahead)


def _described(data: "DataEstimate", ahead: Outlook) -> dict[str, Any]:
    numbers = _numbers(data.spec, ahead)
    numbers |= {"worker_bytes": ahead.worker_bytes, "seconds": ahead.seconds, "fits": not ahead.troubles}
    return numbers | {
        "sources": data.sources,
        "warnings": _warnings(data, ahead),
        "spec": data.spec.to_json(),
    }


def _print_plan(data: "DataEstimate", ahead: Outlook) -> None:
    from raytrain.spec.own_code import what_cannot_apply
    from raytrain.spec.yaml_text import write_yaml

    say(write_yaml(data.spec.to_json()))
    print_fields(_fields(data.spec, _numbers(data.spec, ahead), ahead))
    say()
    _print_sources(data)
    for note in what_cannot_apply(data.spec):
        tell(f"note: {note}")
    for warning in _warnings(data, ahead):
        tell(f"warning: {warning}")


def _sizes_its_vocabulary(loaded: "SpecFile") -> bool:
    """Such a spec may be for data that is on another machine."""
    tokenizer = loaded.spec.data.tokenizer
    model = loaded.written.get("model") or {}
    return bool(model.get("vocab")) or (isinstance(tokenizer, str) and tokenizer != "bytes")


def _with_other_runs(spec: "Spec") -> "Spec":
    from raytrain.spec import parse_spec

    if may_name_a_run(spec):
        return parse_spec(client().resolve(spec.to_json()))
    return spec


def _outlook(spec: "Spec", gpu_memory: str | None) -> Outlook:
    if gpu_memory is None and not is_service_down():
        return client().outlook(spec.to_json())
    from raytrain.control.fitting.estimates import outlook_without_a_cluster

    return outlook_without_a_cluster(
        spec, None if gpu_memory is None else byte_count(gpu_memory, "--gpu-memory")
    )


def _about_its_end(spec: "Spec", ahead: Outlook) -> list[str]:
    from raytrain.spec.budgets import cut_before_its_decay

    cut = cut_before_its_decay(spec, ahead.tokens_per_second)
    return [cut] if cut else []


def _numbers(spec: "Spec", ahead: Outlook) -> dict[str, Any]:
    from raytrain.spec import cost

    steps = spec.last_step if spec.has_a_last_step else None
    tokens = steps and steps * spec.tokens_per_step
    if spec.train.time and not steps and ahead.tokens_per_second:
        tokens = round(spec.train.time * ahead.tokens_per_second)
    return {
        "parameters": cost.parameters(spec),
        "non_embedding_parameters": cost.non_embedding_parameters(spec),
        "trained_parameters": cost.trained_parameters(spec),
        "steps": steps,
        "tokens": tokens,
        "flops": tokens and tokens / spec.tokens_per_step * cost.flops_per_step(spec),
        "checkpoint_bytes": cost.checkpoint_bytes(spec),
    }


def _fields(spec: "Spec", numbers: dict[str, Any], ahead: Outlook) -> list[tuple[str, str | None]]:
    parameters = numbers["parameters"]
    steps = numbers["steps"]
    tokens = numbers["tokens"]
    place = f"on a GPU of {ahead.gpu_bytes / 2**30:,.3g} GiB" if ahead.gpu_bytes else "on the CPU"
    basis = "going by earlier runs" if ahead.is_measured else "at an assumed speed"
    teacher = spec.distill.size if spec.distill else None
    about = "about " if spec.train.time or spec.train.epochs else ""
    return [
        ("recipe", _about_the_recipe(spec)),
        ("parameters", f"{parameters:,} ({numbers['non_embedding_parameters']:,} without the embeddings)"),
        ("trained", f"{numbers['trained_parameters']:,} of LoRA" if spec.model.lora else None),
        ("teacher", f"{teacher.parameters:,} parameters, counted below" if teacher else None),
        ("steps", _about_the_steps(spec, steps)),
        ("tokens", tokens and f"{about}{tokens:,} ({tokens / parameters:,.2f} for each parameter)"),
        ("arithmetic", tokens and f"{numbers['flops']:.2e} FLOPs"),
        ("memory", f"about {ahead.worker_bytes / 2**30:,.1f} GiB for each worker, {place}"),
        ("to fit", f"{' and '.join(ahead.remedies)} will be turned on" if ahead.remedies else None),
        ("checkpoint", fmt.size(numbers["checkpoint_bytes"])),
        (
            "time",
            f"about {fmt.duration(ahead.seconds)} with {ahead.needs}, {basis}" if ahead.seconds else None,
        ),
    ]


def _about_the_steps(spec: "Spec", steps: int | None) -> str:
    size = f"each of {spec.tokens_per_step:,} tokens"
    if spec.train.time and not steps:
        return f"as many as fit in {fmt.duration(spec.train.time)}"
    if spec.train.epochs:
        return f"about {steps:,}, {size}" if steps else "as many as its data comes to"
    return f"{steps:,}, {size}" if steps else f"no end, {size}"


def _about_the_recipe(spec: "Spec") -> str | None:
    if spec.is_tuned:
        return "tuned"
    if spec.recipe == "tuned":
        return "classic's defaults: tuned is not for model.from, or an optimizer of your own"
    return "classic; `recipe: tuned` learns as much from fewer tokens" if spec.takes_a_recipe else None


def _print_sources(data: "DataEstimate") -> None:
    print_table(
        ["~source", ">tokens drawn", ">it has about", ">epochs"],
        [
            [
                each.name,
                fmt.count(each.tokens),
                fmt.count(each.available_tokens),
                "-" if each.epochs is None else f"{each.epochs:,.2f}",
            ]
            for each in data.sources
        ],
    )
