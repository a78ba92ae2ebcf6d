"""Labels each answer with the service's release and its home, so that no client has to ask for them."""

import json

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrain.types.headers import HOME_ID, VERSION
from raytrain.version import __version__

_FOR_OLDER_CLIENTS = (
    f"\nThe service is raytrain {__version__}. If `raytrain --version` shows an older release, "
    f"install raytrain {__version__}"
)


class VersionHeaders:
    def __init__(self, app: ASGIApp, home_id: str) -> None:
        self._app = app
        self._labels = {VERSION: __version__, HOME_ID: home_id}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: Message | None = None

        async def label(message: Message) -> None:
            nonlocal held
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(self._labels)
                is_refusal = message["status"] >= 400 and headers.get("content-type") == "application/json"
                if is_refusal and _may_be_an_older_client(scope):
                    held = message
                    return
            elif held:
                refusal = json.loads(message["body"])
                refusal["error"] += _FOR_OLDER_CLIENTS
                message["body"] = json.dumps(refusal).encode()
                MutableHeaders(scope=held)["content-length"] = str(len(message["body"]))
                await send(held)
            await send(message)

        await self._app(scope, receive, label)


def _may_be_an_older_client(scope: Scope) -> bool:
    """Those before 0.3.0 neither send a release nor read one. All that they show is an error's text."""
    headers = Headers(scope=scope)
    is_urllib = headers.get("user-agent", "").startswith("Python-urllib/")
    return is_urllib and VERSION not in headers and scope["path"].startswith("/api/")
