"""Written answers: against transformers' own `generate`, and how they are read and judged."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain.data.tokenizers.chat import DEFAULT_TEMPLATE
from raytrain.errors import BadInput, DataError
from raytrain.evaluation.answers import answers_in
from raytrain.evaluation.judging import judge
from raytrain.evaluation.reading import item_texts
from raytrain.evaluation.tasks import Item, keep_task, loaded
from raytrain.spec.families import FAMILIES
from raytrain.spec.sections.factories import ModelStep
from raytrain.training import compat
from raytrain.training.fast.attention import CAUSAL
from raytrain.training.inference import packed_weights
from raytrain.training.models.custom_code import CustomModel
from raytrain.training.models.exported import is_right_with_a_cache, load_exported
from tests.support.models import measured, settings_for, task_in, write_model
from tests.support.samples import questions, write_records

RECORDS = [{"prompt": each["query"], "answer": each["choices"][each["gold"]]} for each in questions(9)]


def task_of(tmp_path, records=RECORDS, keys=(), **more):
    return task_in(write_records(tmp_path / "task.jsonl", records), keys, **more)


def generated(model, tokenizer, prompt, tokens, stop):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    new_ids = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(new_ids, skip_special_tokens=True).partition(stop)[0]


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("mistral", {"sliding_window": 6}), ("gemma2", {})],
)
def test_a_batch_writes_what_each_prompt_gives_alone(tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr(packed_weights, "MIN_WEIGHTS", 0)
    folder = write_model(tmp_path / "model", family, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path / "plain"))
    prompts = [f"By the sea. {each['prompt']}" for each in RECORDS]
    wanted = [generated(model, tokenizer, prompt, 8, "e ") for prompt in prompts]
    records = [{"prompt": prompt, "answer": "no"} for prompt in prompts]
    result = measured(folder, task_of(tmp_path, records, {"until": "e ", "max_tokens": 8}))
    assert [each.written for each in answers_in(result)] == wanted
    assert result.score.asked_as == "text"


@pytest.mark.skipif(not compat.can_pack_weights(), reason="it needs oneDNN on x86")
def test_packed_weights_give_the_same_product_and_leave_the_model_as_it_was():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 256), torch.nn.Linear(256, 3))
    inputs = torch.randn(300, 5, 2).permute(2, 1, 0)
    wanted = model(inputs)
    with torch.no_grad(), packed_weights.packed_weights(model, rows=64):
        assert ["forward" in vars(layer) for layer in model] == [True, False]
        torch.testing.assert_close(model(inputs), wanted)
    assert torch.equal(model(inputs), wanted)
    model(inputs).sum().backward()
    assert model[0].weight.grad.any()


class Shifted(torch.nn.Module):
    """It mixes each position with the one before, outside attention, so a KV cache would be wrong."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        return self.inner(states + torch.nn.functional.pad(states, (0, 0, 1, -1)))


@pytest.mark.parametrize("has_a_cache", [True, False])
def test_a_patched_model_uses_a_cache_only_if_that_is_right(tmp_path, has_a_cache):
    inner = load_exported(folder := write_model(tmp_path / "model"))
    if not has_a_cache:
        inner.model.layers[0].mlp = Shifted(inner.model.layers[0].mlp)
    config = {"vocab_size": inner.config.vocab_size, "max_position_embeddings": 48, "eos_token_id": 0}
    steps = [ModelStep(function="patch.py:patch", options={}, seed=0, is_factory=False)]
    model = CustomModel("llama", config, steps, inner).eval()
    assert is_right_with_a_cache(model) == has_a_cache
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inner.generation_config.use_cache = False
    inner.set_attn_implementation("sdpa")
    wanted = [generated(inner, tokenizer, each["prompt"], 5, "\n") for each in RECORDS]
    inner.set_attn_implementation(CAUSAL)
    result = measured(folder, task_of(tmp_path, keys={"max_tokens": 5}), model)
    assert [each.written for each in answers_in(result)] == wanted


def test_the_template_is_used_and_exact_match_counts_the_right_answers(tmp_path):
    folder = write_model(tmp_path / "model", max_position_embeddings=96)
    (folder / "chat_template.jinja").write_text(DEFAULT_TEMPLATE)
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    records = [dict(each) for each in RECORDS]
    for record in records[:3]:
        record["answer"] = [
            "no",
            generated(model, tokenizer, f"User:\n{record['prompt']}\n\nAssistant:\n", 5, "\0"),
        ]
    result = measured(folder, task_of(tmp_path, records, {"max_tokens": 5}))
    assert result.score.metrics == {"exact_match": pytest.approx(3 / 9)}
    assert [each.is_right for each in answers_in(result)] == [True] * 3 + [False] * 6
    assert (result.score.asked_as, result.score.cut_off) == ("chat", 9)
    plain = measured(folder, task_of(tmp_path, records, {"max_tokens": 5, "chat": False})).score
    assert (plain.asked_as, plain.metrics["exact_match"]) == ("text", 0)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(BadInput, match="has no chat template"):
        measured(folder, task_of(tmp_path, records, {"chat": True}))


def test_a_long_prompt_leaves_room_for_its_answer_and_nans_score_nothing(tmp_path):
    model = load_exported(folder := write_model(tmp_path / "model"))
    task = task_of(tmp_path, [{"prompt": "The miller counts " * 40, "answer": "two maps"}, RECORDS[0]])
    assert measured(folder, task, model).score.truncated == 1
    with torch.no_grad():
        model.lm_head.weight.fill_(math.nan)
    assert measured(folder, task, model).score.metrics == {"exact_match": None}


@pytest.mark.parametrize(
    ("keys", "answer", "written", "taken", "is_right"),
    [
        ({}, "Paris", " Paris\n", "Paris", True),
        ({}, "Paris", "paris", "paris", False),
        ({}, 12, "12", "12", True),
        ({"match": "number"}, "3 + 4\n#### 1200", "First 3, so $1,200.00.", "1200.00", True),
        ({"match": "number"}, -5, "It is -5.", "-5", True),
        ({"match": "number"}, -5, "pages 3-5", "5", False),
        ({"match": "number"}, 0.5, "about .5", ".5", True),
        ({"match": "number"}, 12, "either 1,2", "2", False),
        ({"match": "number"}, 1, "none", None, False),
        ({"pattern": r"is \((\w)\)"}, "B", "It is (B), not is (C)", "B", True),
        ({"pattern": r"is \((\w)\)"}, "B", "B", None, False),
        ({"pattern": "= (.*);", "match": "number"}, 7, "x = 7.0; step 2", "7.0", True),
    ],
)
def test_what_is_taken_from_a_text(tmp_path, keys, answer, written, taken, is_right):
    writing = task_of(tmp_path, [{"question": "What?", "answer": answer}], keys).writing
    check = writing.rules[0].checks["exact_match"]
    assert judge(check, written, writing.prompts[0].answers) == (taken, is_right)


def test_shots_are_turns_after_the_system_prompt(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    records = [{"prompt": [system, {"role": "user", "content": text}], "answer": text * 2} for text in "ab"]
    task = task_of(tmp_path, records, shots=1)
    assert [turn["content"] for turn in task.writing.prompts[0].chat] == ["Be brief.", "b", "bb", "a"]
    assert task.items[0].requests == [("Be brief.\n\nb bb\n\nBe brief.\n\na", " aa")]


@pytest.mark.parametrize(
    ("record", "keys", "refusal"),
    [
        ({"prompt": "a", "answer": " "}, {}, ":1: answer is empty"),
        ({"prompt": "", "answer": "b"}, {}, ":1: prompt is empty"),
        ({"prompt": "a", "answer": []}, {}, ":1: answer is empty"),
        ({"prompt": "a", "answer": "b"}, {"match": "number"}, "needs a number in it"),
        ({"prompt": "a", "answer": "b", "passage": "Some more words."}, {}, '"passage" would not be scored'),
        ({"prompt": [{"role": "assistant", "content": "a"}], "answer": "b"}, {}, "ends with the assistant"),
        ({"text": "a"}, {"match": "number"}, "has no prompt and answer"),
        ({"prompt": "a", "answer": "b"}, {"pattern": "("}, "no regular expression"),
        ({"prompt": "a", "answer": "b"}, {"until": "x", "gold": "answer"}, "it is for written answers"),
    ],
)
def test_bad_tasks_are_refused_by_name(tmp_path, record, keys, refusal):
    with pytest.raises((BadInput, DataError), match=refusal):
        task_of(tmp_path, [record], keys)


def test_decontamination_still_finds_records_whose_answers_cannot_be_scored(tmp_path):
    path = write_records(tmp_path / "task.jsonl", [{"question": "Is the river wide?", "answer": True}])
    assert item_texts(settings_for({"path": str(path)}).tasks[0], None) == [("Is the river wide?", "")]


def test_a_task_of_likelihoods_is_stored_as_the_first_version_stored_it(tmp_path):
    digest = keep_task(tmp_path, loaded("last_word", [Item([("a", " b")])], 48))
    stored = '{"form":"last_word","items":[[[["a"," b"]],0,[],1.0]],"context":48,"version":1}'
    assert (tmp_path / digest / "task.json").read_text() == stored
