"""The scores are those of the real lm-eval, item by item. Its data sets are files of the test's own."""

import inspect
import io
import json
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from raytrain.data.tokenizers.chat import DEFAULT_TEMPLATE
from raytrain.errors import DataError
from raytrain.evaluation import harness
from raytrain.evaluation.answers import answers_in
from raytrain.evaluation.judging import judge
from raytrain.evaluation.tasks import Item
from raytrain.spec.yaml_text import write_yaml
from tests.support.models import DISTILGPT2, measured, needs_model, settings_for, task_in, write_model
from tests.support.samples import documents, last_words, minimal_pairs, questions, write_records

pytestmark = pytest.mark.long
SHARED = Path(__file__).parents[3] / "shared/data/evals"
_BY_CHOICE = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
FORMS = {
    "choices": _BY_CHOICE | {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "pairs": _BY_CHOICE
    | {"doc_to_text": "", "doc_to_choice": "{{[sentence_good, sentence_bad]}}", "doc_to_target": 0},
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "{{' ' + continuation}}",
    },
    "corpus": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


def config_for(path, form):
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
    }
    return {"task": "own", "fewshot_split": "test", **data, **FORMS[form]}


def of_lm_eval(folder, task, manager=None, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager, model = (
        manager or TaskManager(include_defaults=False),
        {"pretrained": str(folder), "dtype": "float32"},
    )
    return lm_eval.simple_evaluate(
        "hf", model, [task], device="cpu", batch_size=8, bootstrap_iters=0, task_manager=manager, **options
    )


def assert_agree(ours, theirs, name="own"):
    items, samples = np.load(io.BytesIO(ours.items)), theirs["samples"][name]
    metrics = {key.partition(",")[0]: value for key, value in theirs["results"][name].items()}
    shared = metrics.keys() & ours.score.metrics.keys()
    assert shared and ours.score.count == len(samples)
    assert {key: ours.score.metrics[key] for key in shared} == pytest.approx(
        {key: metrics[key] for key in shared}, rel=1e-4
    )
    for key in shared & {"acc", "acc_norm"}:
        assert list(items[key][0]) == [sample[key] for sample in samples]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("records", "shots"),
    [
        (questions(40), 0),
        (questions(40), 3),
        (last_words(40), 0),
        (minimal_pairs(40), 0),
        ([{"text": " ".join(documents(n))} for n in (1, 2, 9)], 0),
    ],
)
def test_each_form_of_file(model, tmp_path, records, shots):
    task = task_in(path := write_records(tmp_path / "task.jsonl", records), shots=shots)
    theirs = of_lm_eval(model, config_for(path, task.form), num_fewshot=shots)
    asked = [[tuple(each) for each in sample["arguments"]] for sample in theirs["samples"]["own"]]
    assert task.form == "corpus" or [item.requests for item in task.items] == asked
    assert_agree(measured(model, task), theirs)


@needs_model(DISTILGPT2)
@pytest.mark.parametrize(("name", "own"), [("arc_easy", questions(5)), ("lambada_openai", last_words(5))])
def test_a_pretrained_model_on_a_slice(tmp_path, name, own):
    real = (SHARED / f"{name}.jsonl").read_text().splitlines()[:15] if SHARED.exists() else []
    task = task_in(path := write_records(tmp_path / "task.jsonl", [*own, *map(json.loads, real)]))
    folder = Path(huggingface_hub.try_to_load_from_cache(DISTILGPT2, "model.safetensors")).parent
    shutil.copytree(folder, folder := tmp_path / "model")
    assert_agree(measured(folder, task), of_lm_eval(folder, config_for(path, task.form)))


def write_dataset(name, config, splits, records):
    """`datasets` takes a folder with a data set's name for that data set."""
    Path(name).mkdir(parents=True, exist_ok=True)
    # Its cache goes by the files' names, so other records need another name.
    file = f"{zlib.crc32(json.dumps(records).encode())}.jsonl"
    write_records(Path(name, file), records)
    files = [{"split": split, "path": file} for split in splits]
    Path(name, "README.md").write_text(
        f"---\n{json.dumps({'configs': [{'config_name': config, 'data_files': files}]})}\n---\n"
    )


def test_a_named_task_is_as_lm_eval_defines_it(model, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    records = [
        {
            "question": each["query"],
            "choices": {"text": each["choices"], "label": list("ABC")},
            "answerKey": "ABC"[each["gold"]],
        }
        for each in questions(20)
    ]
    write_dataset("allenai/ai2_arc", "ARC-Easy", ("train", "validation", "test"), records)
    task = harness.harness_task("arc_easy", settings_for("arc_easy", shots=1, limit=15)).task
    assert task.items[0].requests[0][0].endswith(f"Question: {records[0]['question']}\nAnswer:")
    folder = str(Path(inspect.getfile(TaskManager)).with_name("arc"))
    manager = TaskManager(include_path=folder, include_defaults=False)  # Reading all of them is slow.
    assert_agree(
        measured(model, task), of_lm_eval(model, "arc_easy", manager, num_fewshot=1, limit=15), "arc_easy"
    )

    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)
    with pytest.raises(DataError, match="no such task"):
        harness._build("arc_esy", None, None, 0, 48)


@pytest.mark.parametrize("chat", [False, True])
def test_gsm8k_gets_lm_evals_answers_and_verdicts(tmp_path, monkeypatch, chat):
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    folder = write_model(tmp_path / "model", max_position_embeddings=128)
    (folder / "chat_template.jinja").write_text(DEFAULT_TEMPLATE)
    records = [
        {"question": each["query"], "answer": f"So.\n#### {n}"} for n, each in enumerate(questions(99))
    ]
    write_dataset("openai/gsm8k", "main", ("test", "train"), records)
    gsm8k = Path(inspect.getfile(TaskManager)).with_name("gsm8k")
    manager = TaskManager(include_path=str(gsm8k), include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)
    task = harness._build("gsm8k", 4, 1, 1234, 128, chat, 24).task
    options = {"num_fewshot": 1, "limit": 4, "gen_kwargs": {"max_gen_toks": 24}, "apply_chat_template": chat}
    samples = of_lm_eval(folder, "gsm8k", manager, **options)["samples"]["gsm8k"]
    ours = measured(folder, task)
    assert [each.written for each in answers_in(ours)] == [each["resps"][0][0] for each in samples[:4]]
    assert list(ours.score.metrics) == ["exact_match", "exact_match_flexible_extract"]

    # A model of random weights is never right, so lm-eval's own scoring is also given texts that may be.
    theirs = manager.load(["gsm8k"])["tasks"]["gsm8k"]
    texts = ["#### 1,200.", "It is $1200", "#### 12\nor 1200", "#### 1200 or 3", "", "-1200"]
    record = {"question": "?", "answer": "So.\n#### 1,200"}
    for pipeline, check in zip(theirs._filters, task.writing.rules[0].checks.values(), strict=True):
        instances = [SimpleNamespace(resps=[text], doc=record, filtered_resps={}) for text in texts]
        pipeline.apply(instances)
        taken = [each.filtered_resps[pipeline.name] for each in instances]
        verdicts = [bool(theirs.process_results(record, [each])["exact_match"]) for each in taken]
        assert [judge(check, text, [record["answer"]]) for text in texts] == list(
            zip(taken, verdicts, strict=True)
        )
        assert any(verdicts)


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"unsafe_code": True}, "executes what the model writes"),
        ({"generation_kwargs": {"do_sample": True, "temperature": 1}}, "at random"),
        ({"generation_kwargs": {"num_beams": 4}}, "generates with num_beams"),
        ({"metric_list": [{"metric": "bleu"}]}, "its own way to score"),
        ({"filter_list": [{"name": "a", "filter": [{"function": "majority_vote"}]}]}, "its own way to score"),
    ],
)
def test_a_task_that_does_more_than_match_a_greedy_answer_is_refused(tmp_path, changes, refusal):
    config = config_for(write_records(tmp_path.parent / "words.jsonl", last_words(3)), "last_word")
    (tmp_path / "own.yaml").write_text(json.dumps(config | {"output_type": "generate_until"} | changes))
    with pytest.raises(DataError, match=refusal):
        harness._build(str(tmp_path / "own.yaml"), None, None, 0, 48)


@pytest.mark.parametrize("splits", [{}, {"fewshot_split": "train"}])
def test_no_item_of_a_named_task_is_its_own_shot(tmp_path, splits):
    path = write_records(tmp_path / "task.jsonl", records := questions(3))
    config = config_for(path, "choices")
    del config["fewshot_split"]
    config["dataset_kwargs"]["data_files"]["train"] = str(path)
    (tmp_path / "own.yaml").write_text(json.dumps(config | splits))
    read = harness._build(str(tmp_path / "own.yaml"), None, 2, 4, 48)
    for item, record in zip(read.task.items, records, strict=True):
        assert item.requests[0][0].count(record["query"]) == 1
        assert item.requests[0][0].count("\n\n") == 2
    assert "their own answer as a shot" in read.departures[0]
    assert read.texts == [(each["query"], f" {each['choices'][each['gold']]}") for each in records]


def test_a_groups_mean_counts_its_tasks_alike(model, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    tasks = [
        config_for(write_records(tmp_path / f"{count}.jsonl", minimal_pairs(count, count)), "pairs")
        | {"task": f"t{count}"}
        for count in (7, 30)
    ]
    group = {
        "group": "both",
        "task": tasks,
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": False}],
    }
    (tmp_path / "group.yaml").write_text(json.dumps(group))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)
    ours, theirs = (
        measured(model, harness._build("both", None, None, 0, 48).task).score,
        of_lm_eval(model, "both", manager),
    )
    assert (ours.count, ours.metrics["acc"]) == (37, pytest.approx(theirs["results"]["both"]["acc,none"]))


def test_a_task_that_shuffles_while_it_loads_has_lm_evals_order(model, tmp_path):
    (tmp_path / "shuffling.py").write_text(
        "import random, numpy\n"
        "def shuffled(data):\n"
        "    return data.select(numpy.random.permutation(random.sample(range(len(data)), 9)))\n"
    )
    config = config_for(write_records(tmp_path / "task.jsonl", questions(20)), "choices")
    path = tmp_path / "own.yaml"
    path.write_text(f"{write_yaml(config)}process_docs: !function shuffling.shuffled\n")
    ours = harness._build(str(path), None, None, 0, 48).task
    asked = of_lm_eval(model, str(path))["samples"]["own"]
    assert [item.requests[0] for item in ours.items] == [tuple(each["arguments"][0]) for each in asked]


def test_wikitext_has_lm_evals_bits_per_byte_despite_an_empty_page(model, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    pages = [{"page": text} for text in ("A well @-@ known mill , ( old ) . ", "", *documents(2))]
    write_dataset(
        "EleutherAI/wikitext_document_level", "wikitext-2-raw-v1", ("train", "validation", "test"), pages
    )
    folder = Path(inspect.getfile(TaskManager)).with_name("wikitext")
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)
    ours = measured(model, harness._build("wikitext", None, None, 0, 48).task).score
    write_dataset(
        "EleutherAI/wikitext_document_level",
        "wikitext-2-raw-v1",
        ("train", "validation", "test"),
        [page for page in pages if page["page"]],
    )
    theirs = of_lm_eval(model, "wikitext", manager)["results"]["wikitext"]
    assert ours.metrics["bits_per_byte"] == pytest.approx(theirs["bits_per_byte,none"], rel=1e-4)


def test_a_named_task_may_be_as_large_as_five_shot_mmlu(tmp_path, monkeypatch):
    """That has 14,042 items, each with about 3,100 characters before each of 4 choices."""
    item = Item([("x" * 3100, " A")] * 4)
    monkeypatch.setattr(harness, "_items_of", lambda *_: [item] * 14_042)
    config = config_for(write_records(tmp_path / "task.jsonl", questions(3)), "choices")
    (tmp_path / "own.yaml").write_text(json.dumps(config))
    assert len(harness._build(str(tmp_path / "own.yaml"), None, 5, 0, 48).task.items) == 14_042
