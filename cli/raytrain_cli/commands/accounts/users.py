"""`user` and `usage`."""

from dataclasses import fields
from typing import Annotated

import typer

from raytrain.types.runs import Priority
from raytrain.types.users import Role, UserPolicy
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import client
from raytrain_cli.options import Json, byte_count
from raytrain_cli.output import one_line, print_json, print_table, say, tell

commands = typer.Typer()
user_commands = typer.Typer(help="Accounts, their tokens, and their shares and limits.", no_args_is_help=True)
UserName = Annotated[str, typer.Argument(metavar="USER")]


@commands.command()
def usage(as_json: Json = False) -> None:
    """Show each user's fair share, and what they have had."""
    users = client().usage()
    if as_json:
        print_json(users)
        return
    print_table(
        [
            "~user",
            ">weight",
            ">fair share",
            ">recent use",
            ">GPU h",
            ">core h",
            ">running",
            ">waiting",
            "~limits",
        ],
        [
            [
                each.user,
                f"{each.policy.weight:g}",
                f"{each.fair_share:.0%}",
                f"{each.recent_share:.0%}",
                f"{each.gpu_hours:,.2f}",
                f"{each.cpu_hours:,.2f}",
                f"{each.running:,}",
                f"{each.waiting:,}",
                limits_text(each.policy),
            ]
            for each in users
        ],
    )


def weight_and_limits_text(policy: UserPolicy) -> str:
    """For a view that has no place of its own for the weight."""
    limits = limits_text(policy)
    if policy.weight == UserPolicy.weight:
        return limits
    weight = f"weight {policy.weight:g}"
    return weight if limits == "none" else f"{weight}, {limits}"


def limits_text(policy: UserPolicy) -> str:
    limits = (
        (policy.max_gpus, fmt.plural(policy.max_gpus or 0, "GPU")),
        (policy.max_running, f"{policy.max_running} running"),
        (policy.max_queued, f"{policy.max_queued} queued"),
        (policy.max_priority, f"{policy.max_priority} priority"),
        (policy.max_parameters, f"{fmt.count(policy.max_parameters)} parameters"),
        (policy.max_tokens, f"{fmt.count(policy.max_tokens)} tokens a run"),
        (policy.max_storage_bytes, fmt.size(policy.max_storage_bytes)),
        (policy.max_time_seconds, f"{fmt.duration(policy.max_time_seconds)} a command"),
    )
    text = ", ".join(text for limit, text in limits if limit is not None) or "none"
    return f"{text}; may run code" if policy.may_run_code else text


@user_commands.command()
def add(
    name: UserName,
    admin: Annotated[bool, typer.Option("--admin", help="They manage every run, user and setting.")] = False,
    as_json: Json = False,
) -> None:
    """Make an account, and print its first token. The service keeps only a hash of it."""
    user = client(create=True).add_user(name, Role.ADMIN if admin else Role.MEMBER)
    if as_json:
        print_json(vars(user) | {"token": user.tokens[0].value})
    else:
        tell(f"Added {name} ({user.role}). They sign in with `raytrain login URL` and this token:")
        say(user.tokens[0].value or "")


@user_commands.command()
def ls(as_json: Json = False) -> None:
    """List the accounts."""
    users = client().users()
    if as_json:
        print_json(users)
    elif users:
        rows = [
            [
                each.name,
                each.role,
                f"{each.policy.weight:g}",
                " ".join(t.id for t in each.tokens),
                limits_text(each.policy),
            ]
            for each in users
        ]
        print_table(["~user", "role", ">weight", "~tokens", "~limits"], rows)
    else:
        say("There are no accounts; `raytrain user add NAME` makes one.")


@user_commands.command()
def rm(name: UserName, as_json: Json = False) -> None:
    """End an account and its tokens, or forget a mistyped name. Its runs stay."""
    user = client().remove_user(name)
    if as_json:
        print_json(user)
    else:
        say(f"Removed {one_line(name)}. Their runs stay; `raytrain cancel --user` ends them.")


@user_commands.command()
def token(
    name: UserName,
    revoke: Annotated[
        str | None, typer.Option(metavar="ID", help='End the token with this id, or "all".')
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the ids of their tokens.")] = False,
    as_json: Json = False,
) -> None:
    """Print a new token for a user, or revoke one. Members can do this for themselves."""
    service = client()
    if revoke is None and not listing:
        new = service.issue_token(name)
        if as_json:
            print_json({"id": new.id, "token": new.value})
        else:
            say(new.value or "")
        return
    user = service.show_user(name) if revoke is None else service.revoke_token(name, revoke)
    if as_json:
        print_json(user)
    elif user.tokens:
        print_table(["id", "made"], [[each.id, fmt.moment(each.created_at)] for each in user.tokens])
    else:
        say(f"{one_line(name)} has no token.")


@user_commands.command("set")
def set_user(
    name: UserName,
    weight: Annotated[
        float | None, typer.Option(help="Their share, relative to others. It starts at 1.")
    ] = None,
    max_gpus: Annotated[float | None, typer.Option(help="The most GPUs that they hold at once.")] = None,
    max_running: Annotated[int | None, typer.Option(help="The most runs that they have running.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="The most runs that they have waiting.")] = None,
    max_priority: Annotated[
        Priority | None, typer.Option(help="Their highest priority.", case_sensitive=False)
    ] = None,
    max_parameters: Annotated[str | None, typer.Option(help="Their largest model, such as 150M.")] = None,
    max_tokens: Annotated[str | None, typer.Option(help="Their longest run, such as 2B.")] = None,
    max_storage: Annotated[
        str | None, typer.Option(help="For their uploads and checkpoints, such as 20GB.")
    ] = None,
    max_time: Annotated[
        str | None, typer.Option(help="Their longest command or lease, such as 12h. Default: the service's.")
    ] = None,
    no_limits: Annotated[bool, typer.Option("--no-limits", help="Lift the limits that they have.")] = False,
    role: Annotated[Role | None, typer.Option(help="member or admin.", case_sensitive=False)] = None,
    may_run_code: Annotated[
        bool | None,
        typer.Option(
            help="Let them run code as the service: in a spec, or with `run --anywhere`.", show_default=False
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Change a user's share, limits or role."""
    given = {
        "weight": weight,
        "max_gpus": max_gpus,
        "max_running": max_running,
        "max_queued": max_queued,
        "max_priority": max_priority,
        "max_parameters": max_parameters,
        "max_tokens": max_tokens,
        "max_storage_bytes": None if max_storage is None else byte_count(max_storage, "--max-storage"),
        "max_time_seconds": max_time,
        "role": role,
        "may_run_code": may_run_code,
    }
    lifted = dict.fromkeys(
        each.name for each in fields(UserPolicy) if no_limits and each.name.startswith("max_")
    )
    service = client()
    policy = service.set_user(
        name, **lifted | {key: value for key, value in given.items() if value is not None}
    )
    if not any(each.user == name and (each.fair_share or each.recent_share) for each in service.usage()):
        tell(f"warning: {one_line(name)} has no account and no run; `raytrain user rm` undoes a typo")
    if as_json:
        print_json(policy)
    else:
        say(f"{one_line(name)}: weight {policy.weight:g}; limits: {limits_text(policy)}")
