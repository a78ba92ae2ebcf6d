"""The process that generates text keeps its bounds."""

import psutil
import pytest

from raytrain.control.models import generation as talking
from raytrain.errors import BadInput, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.inference import Question
from raytrain.types.users import Caller, Role
from tests.release.stored import RELEASES, unpacked
from tests.support.service import eventually

TEMPLATE = """{% if messages[0].content == 'memory' %}{{ messages[0].content * 10**9 }}{% endif %}
{% if messages[0].content == 'time' %}{% for _ in range(99999) %}{% for _ in range(99999) %}
{%- endfor %}{% endfor %}{% endif %}The"""


@pytest.mark.long
def test_a_greedy_template_is_cut_short_and_an_idle_process_ends(tmp_path, monkeypatch):
    home = Home(unpacked(RELEASES[-1], tmp_path) / "home")
    for folder in home.tokenizers.iterdir():
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    talker = talking.InferenceProcess(home, Store(home.store_file))
    model = talker.model("whole", Caller("member", Role.MEMBER))

    def ask(text):
        replies, question = [], Question([{"role": "user", "content": text}], 3, 0, 1, None, [])
        talker.ask(model, question, lambda reply: not replies.append(reply))
        return replies[-1].ending.completion_tokens

    with pytest.raises(BadInput, match="MemoryError"):
        ask("memory")
    assert ask("hello") == 3
    monkeypatch.setattr(talking, "MAX_SECONDS", 1 - talking.SPARE_SECONDS)
    with pytest.raises(RaytrainError, match="took too long"):
        ask("time")
    monkeypatch.undo()
    monkeypatch.setattr(talking, "IDLE_SECONDS", 0.5)
    assert ask("hello") == 3
    process = psutil.Process(talker._process.pid)
    eventually(lambda: not process.is_running(), 10)
