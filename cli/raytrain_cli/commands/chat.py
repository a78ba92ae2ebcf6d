"""`chat`."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from raytrain.client.models import run_or_origin
from raytrain.types.inference import MAX_NEW_TOKENS
from raytrain.utils.formatting import plural, storable
from raytrain_cli.connect import client, started_client
from raytrain_cli.options import Best, Json, ModelName, Step, checkpoint_of
from raytrain_cli.output import harmless, one_line, print_json, say, tell

commands = typer.Typer()


@commands.command()
def chat(
    run: ModelName,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    tokens: Annotated[int, typer.Option(min=1, max=MAX_NEW_TOKENS, help="The most in one answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="For repeatable answers.")] = None,
    step: Step = None,
    best: Best = False,
    as_json: Json = False,
) -> None:
    """Talk to a model, a line at a time. /reset forgets the history, and Ctrl-D ends it."""
    at = checkpoint_of(step, best)
    found = run_or_origin(run, lambda name: client().show(name), has_a_step=at is not None)
    model = found if isinstance(found, str) else found.id
    service = started_client()
    is_typed = sys.stdin.isatty() and not as_json
    opening = [{"role": "system", "content": storable(system)}] if system else []
    messages = list(opening)
    if is_typed:
        with suppress(ImportError):
            import_module("readline")
        title = found if isinstance(found, str) else f"{found.id} ({found.name})"
        tell(f"Talking to {one_line(title)}. /reset forgets the history, and Ctrl-D ends it.")
    while (line := _next_line("> " * is_typed)) is not None:
        if line == "/reset":
            messages = list(opening)
        elif line:
            messages.append({"role": "user", "content": line})
            answer = service.chat(model, messages, step=at, tokens=tokens, temperature=temperature, seed=seed)
            try:
                for text in answer:
                    print("" if as_json else harmless(text), end="", flush=True)
            except KeyboardInterrupt:
                if not is_typed:
                    raise
            if not as_json:
                say("\n" * is_typed)
            messages.append({"role": "assistant", "content": answer.text})
            if answer.truncated_tokens:
                tell(f"note: the model did not see the first {plural(answer.truncated_tokens, 'token')}")
            if answer.finish_reason == "length":
                tell("note: the answer was cut off by --tokens, or by the service's time limit")
    if as_json:
        print_json({"id": model, "messages": messages})


def _next_line(prompt: str) -> str | None:
    try:
        line = storable(input(prompt)).lstrip("\ufeff").strip()
    except EOFError:
        print(end="\n" * bool(prompt))
        return None
    return None if line in ("/exit", "/quit") else line
