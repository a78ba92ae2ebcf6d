"""Puts a folder on the Hugging Face Hub, as one commit."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from raytrain.errors import BadInput, RaytrainError

REPO_PATTERN = r"^([A-Za-z0-9][A-Za-z0-9._-]{0,95}/)?[A-Za-z0-9_][A-Za-z0-9._-]{0,95}$"
TIMEOUT_SECONDS = 120.0  # of silence. The Hub may take a minute over a commit
_REFUSALS = (400, 401, 402, 403, 404, 413)


@cache
def limit_waiting() -> None:
    """The client waits for ever in most calls. Those that have a `timeout` of their own need it given."""
    from huggingface_hub import get_session, set_client_factory

    # As a factory, because the client is made anew after each connection that fails.
    like = partial(type(usual := get_session()), event_hooks=usual.event_hooks, follow_redirects=True)
    set_client_factory(lambda: like(timeout=TIMEOUT_SECONDS))


def own_token() -> str:
    from huggingface_hub import get_token

    if not (token := get_token()):
        raise BadInput("publishing needs your Hub token: run `hf auth login`, or set HF_TOKEN")
    return token


def check_repo(repo: str) -> None:
    if not re.fullmatch(REPO_PATTERN, repo) or re.search(r"--|\.\.|[.-](/|$)|\.git$", repo):
        raise BadInput(f'"{repo}" is not the name of a repository, such as user/my-model')


def upload(
    folder: Path, repo: str, token: str, *, private: bool, is_wanted: Callable[[], bool] = lambda: True
) -> str:
    """Returns the model's page. A repository that is public already is not used for a private model."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi(token=token)
    try:
        check_repo(repo)
        limit_waiting()
        page = hub.create_repo(repo, private=private or None, exist_ok=True)
        if private and not hub.model_info(page.repo_id, timeout=TIMEOUT_SECONDS).private:
            raise BadInput(
                f"{page.repo_id} exists and is public: make it private on the Hub, or choose another name"
            )
        files = [CommitOperationAdd(_place_of(path.name), path) for path in sorted(folder.iterdir())]
        hub.preupload_lfs_files(page.repo_id, files)
        if not is_wanted():
            raise HubRefusal("the upload was called off")
        hub.create_commit(page.repo_id, files, commit_message="Upload a model that raytrain trained")
    except RaytrainError:
        raise
    except Exception as error:  # the client has a type for each way to fail
        cause = " ".join(str(error).replace(token, "[token]").split())[:400]
        is_refusal = getattr(getattr(error, "response", None), "status_code", 0) in _REFUSALS
        raise (HubRefusal if is_refusal else RaytrainError)(f"the Hub did not take {repo}: {cause}") from None
    return str(page)


class HubRefusal(RaytrainError):
    """Trying again as it is cannot help."""


def _place_of(name: str) -> str:
    return f"runs/{name}" if name.startswith("events.out.") else name  # where the Hub's TensorBoard looks
