"""The process that generates text keeps its bounds."""

import psutil
import pytest

from raytrain.control.models import generation
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore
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


def give_it_a_template(home, store, name):
    """A stored tokenizer is named by its hash, so the run is pointed at a new one."""
    run = store.runs.resolve(name, None)
    tokenizers = TokenizerStore(home.tokenizers)
    old_id = DataPlan.from_json(store.runs.data_plan(run)).tokenizer
    tokenizer = tokenizers.get(old_id).with_chat_template(TEMPLATE)
    tokenizers.add(tokenizer)
    store._db.write("UPDATE runs SET data = replace(data, ?, ?)", old_id, tokenizer.id)


@pytest.mark.long
def test_a_greedy_template_is_cut_short_and_an_idle_process_ends(tmp_path, monkeypatch):
    home = Home(unpacked(RELEASES[-1], tmp_path) / "home")
    store = Store(home.store_file)
    give_it_a_template(home, store, "whole")
    inference = generation.InferenceProcess(home, store)
    model = inference.model("whole", Caller("member", Role.MEMBER))

    def ask(text):
        replies, question = [], Question([{"role": "user", "content": text}], 3, 0, 1, None, [])
        inference.ask(model, question, lambda reply: not replies.append(reply))
        return replies[-1].ending.completion_tokens

    with pytest.raises(BadInput, match="MemoryError"):
        ask("memory")
    assert ask("hello") == 3
    monkeypatch.setattr(generation, "MAX_SECONDS", 1 - generation.SPARE_SECONDS)
    with pytest.raises(RaytrainError, match="took too long"):
        ask("time")
    monkeypatch.undo()
    monkeypatch.setattr(generation, "IDLE_SECONDS", 0.5)
    assert ask("hello") == 3
    process = psutil.Process(inference._process.pid)
    eventually(lambda: not process.is_running(), 10)
