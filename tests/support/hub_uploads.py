"""As much of the Hugging Face Hub as the real client needs to make a repository and commit to it.

As huggingface_hub documents it: creating a repository that exists leaves its visibility alone, its settings
change that, and a commit keeps the files that it does not name.
"""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_onlyforthetests"


class HubForUploads(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        self.private, self.files, self.blobs, self.failures = {}, {}, {}, 0
        self.stalled, self.go_on = [], threading.Event()  # repositories named "slow" wait with their files
        self.before = {}  # by action, such as "commit": what happens first, once. A number refuses it
        self.public_commits = []  # the repositories that were public when a commit arrived
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_): ...

    def _answer(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/blobs/"):
            hub.blobs[self.path.removeprefix("/blobs/")] = body
            return self._send({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid credentials"}, 401)
        if self.path == "/api/validate-yaml":
            return self._send({})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if repo in hub.private else 200
            hub.private.setdefault(repo, bool(asked.get("private")) or asked.get("visibility") == "private")
            return self._send({"url": f"{hub.url}/{repo}"}, status)
        if self.path.endswith("/lfs/objects/batch"):
            wanted = json.loads(body)["objects"]
            places = [
                each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}} for each in wanted
            ]
            return self._send({"transfer": "basic", "objects": places})
        repo, action = re.match(r"/api/models/([^/]+/[^/?]+)/?(\w*)", self.path).groups()
        meanwhile = hub.before.pop(action, None)
        if meanwhile and isinstance(status := meanwhile(), int):
            return self._send({"error": "Refused"}, status)
        if action == "settings":
            asked = json.loads(body)
            hub.private[repo] = asked.get("private", asked.get("visibility") == "private")
            return self._send({})
        if action == "preupload":
            if "slow" in repo:
                hub.stalled.append(repo)
                hub.go_on.wait(60)
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = [
                ("lfs" if re.search("safetensors|tfevents", path) else "regular", path) for path in paths
            ]
            return self._send(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for mode, p in modes]}
            )
        if action == "commit":
            return self._commit(repo, [json.loads(line)["value"] for line in body.splitlines()])
        siblings = [{"rfilename": name} for name in (".gitattributes", *hub.files.get(repo, ()))]
        return self._send({"id": repo, "private": hub.private[repo], "siblings": siblings})

    do_GET = do_POST = do_PUT = _answer

    def _commit(self, repo, values):
        hub = self.server
        if hub.failures:
            hub.failures -= 1
            return self._send({"error": "Try again later"}, 422)
        if not hub.private[repo]:
            hub.public_commits.append(repo)
        hub.files[repo] = hub.files.get(repo, {}) | {
            each["path"]: hub.blobs[each["oid"]] if "oid" in each else base64.b64decode(each["content"])
            for each in values[1:]
        }
        return self._send({"commitUrl": f"{hub.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def _send(self, value, status=200):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
