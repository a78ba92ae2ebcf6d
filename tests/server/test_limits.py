"""Input past each limit in docs/limits.md, with the command and the service capped in memory and time."""

import json
import resource
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from raytrain import BadInput, Client
from raytrain.spec import load_spec
from tests.support.service import RAYTRAIN

MINIMAL = "data: {sources: [{builtin: python-stdlib}]}\ntrain: {steps: 1}\n"
LAUGHS = "a0: &a0 TEXT\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
SPECS = {
    "size": ("#" * 2**24, "256 KiB at most"),
    "nesting": ("name: " + "[" * 10**5, "deeper than 20 levels"),
    "aliased values": (LAUGHS, "more than 100,000 values"),
    "aliased text": (LAUGHS.replace("TEXT", "x" * 200_000), "more than 2 MiB of text"),
    "sources": (json.dumps({"data": {"sources": ["a"] * 1001}}), "1,000 items at most"),
    "name": (f"{MINIMAL}name: {'x' * 201}", "1 to 200 characters"),
}
ARGUMENTS = {
    "override": (["plan", "spec.yaml", "a." * 50_000 + "a=1"], "deeper than 20 levels"),
    "members": (
        ["sweep", "spec.yaml", *(f"key{n}=1,2,3,4,5,6,7,8" for n in range(20))],
        "1,000 members at most",
    ),
    "seeds": (["sweep", "spec.yaml", "--seeds", "1000000000"], "1,000 members at most"),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def refusal_of(arguments, folder):
    done = subprocess.run(
        [RAYTRAIN, *arguments], cwd=folder, preexec_fn=capped, capture_output=True, text=True
    )
    assert done.returncode == 2 and len(done.stderr) < 1000, done.stderr[-1000:]
    return done.stderr


@pytest.mark.parametrize("case", SPECS)
def test_a_spec_past_a_limit(tmp_path, case):
    text, cause = SPECS[case]
    (tmp_path / "spec.yaml").write_text(text)
    assert cause in refusal_of(["submit", "spec.yaml"], tmp_path)


@pytest.mark.parametrize("case", ARGUMENTS)
def test_arguments_past_a_limit(tmp_path, case):
    arguments, cause = ARGUMENTS[case]
    (tmp_path / "spec.yaml").write_text(MINIMAL)
    assert cause in refusal_of(arguments, tmp_path)


def test_requests_past_a_limit(home, store, values, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "raytrain.server.serving", home.root, str(listener.fileno())]
        api = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], preexec_fn=capped
        )
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with api:
        admin = Client(f"http://{address}", home.token)
        member = Client(admin.url, admin.add_user("ann").tokens[0].value)

        def ask(method, path, size=0):
            headers = {"Authorization": f"Bearer {member.token}", "Content-Length": size}
            connection = HTTPConnection(address)
            connection.request(method, f"/api/v1{path}", headers=headers)
            answer = connection.getresponse()
            return answer.status, json.load(answer).get("error")

        assert ask("POST", "/uploads", 2**36 + 1) == (413, "a request to /uploads is 65,536 MiB at most")
        assert ask("POST", "/runs", 2**21 + 1) == (413, "a request to /runs is 2 MiB at most")
        with (tmp_path / "sparse.txt").open("wb") as file:
            file.truncate(2**36 + 1)
        with pytest.raises(BadInput, match=r"sparse\.txt is larger than the 64 GiB"):
            member.submit(load_spec(values, [f"data.sources=[{file.name}]"]))
        with pytest.raises(BadInput, match="2 MiB at most"):
            admin.submit(values | {"loss": {"factory": "a.py:b", "options": {"text": "x" * 2**25}}})
        with pytest.raises(BadInput, match="parameters at most"):
            admin.submit(values, ["model.layers=1T"])
        assert admin.runs() == []


def test_a_long_log_line_is_cut(api, store, values):
    run = api.post("/runs", json={"spec": values}).json()["id"]
    store.history.add_lines(run, [(0, "x" * 10**7)])
    assert api.get(f"/runs/{run}/logs").json()[-1]["text"] == "x" * 10_000
