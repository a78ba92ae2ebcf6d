"""Signing in through an OpenID Connect provider: the code flow, with PKCE.

The browser that begins it holds a secret, from which the state, the nonce and the verifier follow. So an
answer counts only in that browser, and the service keeps nothing that strangers could crowd out.
"""

import hmac
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any
from urllib.parse import urlsplit

from raytrain.errors import Forbidden, RaytrainError
from raytrain.home import Home
from raytrain.types.users import Provider
from raytrain.utils.formatting import first_words
from raytrain.utils.networks import is_plain_http, unanswered

SECONDS = 900  # from the start to the answer
TIMEOUT_SECONDS = 10
MEMBERSHIPS_SCOPE = "read-memberships"  # Hugging Face's, for a user's organisations


class OpenId:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._clients: dict[
            tuple[str, str, str], Any
        ] = {}  # the last, with the provider's endpoints and keys
        self._answered: dict[str, float] = {}

    def check(self, provider: Provider, client_secret: str) -> None:
        with _asking(provider):
            self._client(provider, client_secret)

    def begin(self, provider: Provider) -> tuple[str, str]:
        """Where the browser goes, and its secret."""
        secret = f"{int(time.time())}.{secrets.token_urlsafe(32)}"
        derived = {name: self._derive(secret, name) for name in ("state", "nonce", "code_verifier")}
        with _asking(provider):
            client = self._own_client(provider)
            scope = _scope_for(provider, client.server_metadata.get("scopes_supported") or ())
            answer = client.create_authorization_url(provider.public_url, scope=scope, **derived)
        return answer["url"], secret

    def finish(self, provider: Provider, secret: str, state: str, code: str) -> dict[str, Any]:
        """What the provider says of them."""
        if not hmac.compare_digest(state.encode(errors="replace"), self._derive(secret, "state").encode()):
            raise Forbidden("this sign-in was not begun in this browser: sign in again")
        began = secret.partition(".")[0]
        if state in self._answered or time.time() > int(began) + SECONDS:
            raise Forbidden("this sign-in is used or too old: sign in again")
        with _asking(provider):
            client = self._own_client(provider)
            verifier = self._derive(secret, "code_verifier")
            token = client.fetch_access_token(provider.public_url, code=code, code_verifier=verifier)
            token["userinfo"] = claims = client.parse_id_token(token, self._derive(secret, "nonce"))
            more = client.userinfo(token=token) if "userinfo_endpoint" in client.server_metadata else {}
            subject = str(claims["sub"])
            if more and str(more.get("sub")) != subject:  # its e-mail and groups decide who may join
                raise ValueError("its user information is about somebody else")
        recent = {each: at for each, at in list(self._answered.items()) if at > time.time() - SECONDS}
        self._answered = recent | {state: time.time()}
        return {**claims, **more, "sub": subject}

    def _derive(self, secret: str, name: str) -> str:
        return hmac.new(
            self._home.token.encode(), f"{name}:{secret}".encode(errors="replace"), "sha256"
        ).hexdigest()

    def _own_client(self, provider: Provider) -> Any:
        if not self._home.client_secret_file.exists():
            raise RaytrainError(
                "its client secret is never archived, so the admin must set the provider again"
            )
        return self._client(provider, self._home.client_secret_file.read_text())

    def _client(self, provider: Provider, client_secret: str) -> Any:
        from authlib.integrations.base_client import BaseApp, OAuth2Mixin, OpenIDMixin
        from authlib.integrations.requests_client import OAuth2Session

        key = (provider.issuer, provider.client_id, client_secret)
        client = self._clients.get(key)
        if not client:
            client = type("Client", (OAuth2Mixin, OpenIDMixin, BaseApp), {"client_cls": OAuth2Session})(
                None,
                client_id=provider.client_id,
                client_secret=client_secret,
                server_metadata_url=f"{provider.issuer}/.well-known/openid-configuration",
                client_kwargs={"code_challenge_method": "S256", "default_timeout": TIMEOUT_SECONDS},
            )
            _require_https(client.load_server_metadata())
            self._clients = {key: client}
        return client


def _scope_for(provider: Provider, supported: Collection[str]) -> str:
    """Asks only for what the rules need. A provider may refuse a scope that it does not know."""
    kinds = {rule.partition(":")[0] for rule in provider.admitted}
    scopes = ["openid", "profile"]
    if "email" in kinds:
        scopes.append("email")
    is_hugging_face = urlsplit(provider.issuer).hostname == "huggingface.co"
    if "org" in kinds and (is_hugging_face or MEMBERSHIPS_SCOPE in supported):
        scopes.append(MEMBERSHIPS_SCOPE)
    return " ".join(scopes)


def _require_https(metadata: dict[str, Any]) -> None:
    """The client secret and members' tokens go to the endpoints that the provider names."""
    for name in ("authorization_endpoint", "token_endpoint", "userinfo_endpoint", "jwks_uri"):
        if name in metadata and is_plain_http(metadata[name]):
            raise ValueError(f"its {name} is plain HTTP to another host, and needs https")


@contextmanager
def _asking(provider: Provider) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Authlib, its JOSE library and requests each have their own
        cause = first_words(_cause_of(error), 300)
        raise RaytrainError(f"signing in through {provider.issuer} failed: {cause}") from None


def _cause_of(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return f"it answered with the status {status}"
    if isinstance(error, JSONDecodeError):
        return "its answer is not that of an OpenID provider"
    return unanswered(error) or str(error)
