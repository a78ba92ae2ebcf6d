"""As much of the Hugging Face Hub as the real `datasets` client needs to stream one dataset."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "lab/stories"


class HubStandIn(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.head = {}, None
        self.faults = []  # one for each coming download of data: "drop", a status, or None
        self.downloaded = set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def commit(self, files):
        self.head = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_): ...

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urlsplit(self.path)
        match = re.fullmatch(rf"(?:/api)?/datasets/{REPO}(?:/([\w-]+)/([^/]+)(?:/(.*))?)?", unquote(url.path))
        if not match:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = match[1], match[2], match[3] or ""
        commit = self.server.head if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self._file(path, files, commit)
        entries = _entries(files)
        if action == "tree":
            is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            below = [e for e in entries if e["path"].startswith(f"{path}/" if path else "")]
            found = [e for e in below if is_recursive or "/" not in e["path"][len(path) + 1 :]]
            return self._json(found) if found else self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        if action == "paths-info":
            wanted = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self._json([entry for entry in entries if entry["path"] in wanted])
        return self._json({"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    do_GET = do_HEAD = do_POST = _answer

    def _file(self, path, files, commit):
        headers = {"X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        if path not in files:
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content, status, fault = files[path], 200, None
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        if self.command == "GET" and path != "README.md":
            self.server.downloaded.add(path)
            fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self._send(fault, headers={"Retry-After": "0"})
        return self._send(status, content, headers, cut_short=fault == "drop")

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, content=b"", headers=None, cut_short=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if cut_short else content)
        self.close_connection |= cut_short


def _entries(files):
    folders = {name.rsplit("/", depth)[0] for name in files for depth in range(1, name.count("/") + 1)}
    return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]
