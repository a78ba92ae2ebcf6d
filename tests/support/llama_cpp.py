"""The real llama.cpp, on loopback."""

import json
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.ports import free_port
from tests.support.service import eventually

TEXTS = (
    "A café owner naïvely paints; Æsop's São Paulo, 東京 and Привет.",
    "def f(x):\n\tif x >= 12345:  # it's\r\n        return {'a': [1, 2.5]}\n\n\n",
    "So 🙂, 👩‍👩‍👧 and 🇳🇴!!  Two spaces ",
    "लड़की किताब पढ़ती है। كَتَبَ தமிழ் น้ำ",
)


@contextmanager
def llama_server(file):
    url = f"http://127.0.0.1:{(port := free_port())}"

    def ask(path, **body):
        with build_opener(ProxyHandler({})).open(
            Request(url + path, json.dumps(body).encode()), timeout=120
        ) as answer:
            return json.load(answer)

    def is_up():
        assert server.poll() is None, (log.seek(0), log.read()[-3000:])
        with suppress(OSError):
            return ask("/tokenize", content="a")

    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "--parallel",
        "1",
        "--threads",
        "1",
        "--ctx-size",
        "256",
    ]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(["llama-server", "-m", file, *options], stdout=log, stderr=log) as server,
    ):
        try:
            eventually(is_up, 60, 0.05)
            yield ask
        finally:
            server.kill()


def assert_the_same(ask, folder, prompt, tokens=12):
    """Its token ids, and its greedy tokens after a text or a chat. It gives those."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for text in TEXTS:
        assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
    if not isinstance(prompt, str):
        rendered = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        assert ask("/apply-template", messages=prompt)["prompt"] == rendered
        prompt = rendered
    ids = torch.tensor([tokenizer.encode(prompt)])
    expected = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :].tolist()
    answer = ask("/completion", prompt=prompt, n_predict=tokens, temperature=0, return_tokens=True)
    assert answer["tokens"] == expected, (answer["content"], tokenizer.decode(expected))
    return answer
