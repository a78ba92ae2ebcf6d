"""Puts a folder on the Hugging Face Hub, as one commit."""

import re
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from raytrain.errors import BadInput, RaytrainError
from raytrain.utils.formatting import first_words, some_of
from raytrain.utils.networks import unanswered

REPO_PATTERN = r"^([A-Za-z0-9][A-Za-z0-9._-]{0,95}/)?[A-Za-z0-9_][A-Za-z0-9._-]{0,95}$"
TIMEOUT_SECONDS = 120.0  # of silence. The Hub may take a minute over a commit
_REFUSALS = (400, 401, 402, 403, 404, 413)
# What the Hub adds to a repository, and what an earlier upload may have left under another name.
_USUAL_FILES = re.compile(r"\.gitattributes|runs/events\.out\.[^/]*|model-\w+\.gguf")


@cache
def limit_waiting() -> None:
    """The client waits for ever in most calls. Those that have a `timeout` of their own need it given."""
    from huggingface_hub import get_session, set_client_factory

    # As a factory, because the client is made anew after each connection that fails.
    usual = get_session()
    like = partial(type(usual), event_hooks=usual.event_hooks, follow_redirects=True)
    set_client_factory(lambda: like(timeout=TIMEOUT_SECONDS))


def own_token() -> str:
    from huggingface_hub import get_token

    token = get_token()
    if not token:
        raise BadInput("publishing needs your Hub token: run `hf auth login`, or set HF_TOKEN")
    return token


def check_repo(repo: str) -> None:
    if not re.fullmatch(REPO_PATTERN, repo) or re.search(r"--|\.\.|[.-](/|$)|\.git$", repo):
        raise BadInput(f'"{repo}" is not the name of a repository, such as user/my-model')


class HubTarget(NamedTuple):
    repo: str
    private: bool


class Tracker:
    """What an upload asks, and tells, as it goes. This one knows of no other request."""

    def is_wanted(self) -> bool:
        return True

    def last_wish(self) -> HubTarget | None:
        """That of the request which has taken this one's place."""
        return None

    def saw(self, url: str, private: bool) -> None:
        """The Hub has reported the repository's visibility."""

    def sending(self, url: str, private: bool) -> None:
        """The commit is about to be sent."""

    def sent(self, url: str, private: bool) -> None:
        """The Hub has taken the commit."""


def upload(folder: Path, repo: str, token: str, *, private: bool, tracker: Tracker | None = None) -> None:
    """It leaves the repository private or public, as asked, whatever it was before."""
    try:
        check_repo(repo)
        limit_waiting()
        _Upload(HubTarget(repo, private), token, tracker or Tracker()).send(folder)
    except RaytrainError:
        raise
    except Exception as error:  # the client has a type for each way to fail
        status = getattr(getattr(error, "response", None), "status_code", 0)
        cause = first_words(_cause_of(error, status).replace(token, "[token]"), 400)
        kind = HubRefusal if status in _REFUSALS else RaytrainError
        raise kind(f"the Hub did not take {repo}: {cause}") from None


def _cause_of(error: Exception, status: int) -> str:
    """The client's own text is mostly URLs and request ids. Only what the Hub itself said is quoted."""
    if status == HTTPStatus.UNAUTHORIZED:
        return "it does not know this token. Make one with write access, in your settings there"
    said = getattr(error, "server_message", None)
    if status == HTTPStatus.FORBIDDEN:
        cause = "this token may not write there: check the name before the slash, and its write access"
    elif status:
        cause = f"it answered with the status {status}"
    else:
        return unanswered(error) or str(error)
    return f'{cause}. It says: "{said}"' if said else cause


class _Upload:
    def __init__(self, wish: HubTarget, token: str, tracker: Tracker) -> None:
        from huggingface_hub import HfApi

        self._hub = HfApi(token=token)
        self._wish = wish
        self._tracker = tracker
        self._require_wanted()
        # The Hub ignores `private` for a repository that exists.
        page = self._hub.create_repo(wish.repo, private=wish.private, exist_ok=True)
        self._repo = page.repo_id
        self._url = str(page)

    def send(self, folder: Path) -> None:
        """A repository becomes private before any file is sent, and public only after the commit."""
        from huggingface_hub import CommitOperationAdd

        files = [CommitOperationAdd(_place_of(path.name), path) for path in sorted(folder.iterdir())]
        self._look()
        if self._wish.private:
            self._set_visibility()
        elif self._is_private:
            self._require_only({file.path_in_repo for file in files})
        self._hub.preupload_lfs_files(self._repo, files)
        self._look()
        if self._wish.private:
            self._set_visibility()  # an earlier request may have made it public meanwhile
        self._require_wanted()
        self._tracker.sending(self._url, self._is_private)
        self._hub.create_commit(self._repo, files, commit_message="Upload a model that raytrain trained")
        try:
            self._look()
            self._set_visibility()
        finally:
            self._tracker.sent(self._url, self._is_private)

    def _look(self) -> None:
        info = self._hub.model_info(self._repo, timeout=TIMEOUT_SECONDS)
        self._is_private = bool(info.private)
        self._present = [file.rfilename for file in info.siblings or ()]
        self._tracker.saw(self._url, self._is_private)

    def _set_visibility(self) -> None:
        if self._is_private == self._wish.private:
            return
        self._require_wanted()
        self._hub.update_repo_settings(self._repo, private=self._wish.private)
        # A later request may have looked at the repository just before this change arrived.
        if not self._tracker.is_wanted() and (later := self._tracker.last_wish()):
            names = (self._repo.lower(), self._repo.lower().partition("/")[2])
            if later.repo.lower() in names:
                self._wish = later
                self._hub.update_repo_settings(self._repo, private=later.private)
        self._look()
        if self._is_private != self._wish.private:
            raise HubRefusal(f"the Hub keeps {self._repo} {'private' if self._is_private else 'public'}")

    def _require_only(self, names: set[str]) -> None:
        others = [name for name in self._present if name not in names and not _USUAL_FILES.fullmatch(name)]
        if others:
            raise BadInput(
                f"{self._repo} is private, and holds other files that would become public: "
                f"{some_of(others)}. Choose another name, or make it public on the Hub yourself"
            )

    def _require_wanted(self) -> None:
        if not self._tracker.is_wanted():
            raise HubRefusal("the upload was called off, because a later request has taken its place")


class HubRefusal(RaytrainError):
    """Trying again as it is cannot help."""


def _place_of(name: str) -> str:
    return f"runs/{name}" if name.startswith("events.out.") else name  # where the Hub's TensorBoard looks
