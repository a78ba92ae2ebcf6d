"""Scoring, talking to and taking away the models of a real service."""

import json
import shlex
import subprocess
from types import SimpleNamespace

import openai
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain import BadInput, Client, Forbidden
from raytrain.training.inference.sampling import sample
from tests.support.llama_cpp import assert_the_same, llama_server
from tests.support.models import measured, task_in, write_model
from tests.support.samples import documents, essays, minimal_pairs, questions, write_records, write_texts
from tests.support.service import ENDLESS, RAYTRAIN, eventually, held
from tests.support.tools import needs

LEARNS = ("train.steps=60", "optimizer.lr=2e-2", "train.log_every=4", "model.dropout=0.1")
CHAT = [{"role": "user", "content": "Who counts?"}, {"role": "assistant", "content": "The miller."}]
TOOL = {"type": "function", "function": {"name": "count", "parameters": {}}}


def unscored(curve):
    return [{k: v for k, v in each.items() if "eval/" not in k} for each in curve if "loss" in each]


@pytest.fixture(scope="module")
def quiz(_shared_service):
    return write_records(_shared_service.folder / "quiz.jsonl", questions(60))


@pytest.fixture(scope="module")
def trained(_shared_service):
    return _shared_service.finish(_shared_service.submit(*LEARNS, "checkpoint.at=[0, 30]")).id


def test_checkpoints_are_scored_once_and_their_scores_join_the_curve(service, trained, quiz, tmp_path):
    before = service.client.metrics(trained)
    pairs = write_records(tmp_path / "pairs.jsonl", minimal_pairs(20))
    done = service.json(
        "eval",
        trained,
        "--on",
        "quiz.jsonl",
        "--on",
        pairs,
        "--on",
        "corpus.txt",
        "--steps",
        "0,60",
        "--wait",
    )
    results = {(each["step"], each["task"]): each for each in done["results"]}
    assert {key: each["count"] for key, each in results.items() if each["model"] == trained} == {
        (step, task): count
        for step in (0, 60)
        for task, count in (("quiz", 60), ("pairs", 20), ("corpus", 1))
    }
    service.client.export(trained, tmp_path / "model")
    assert results[60, "quiz"]["metrics"] == pytest.approx(
        measured(tmp_path / "model", task_in(quiz)).score.metrics
    )
    assert results[60, "corpus"]["metrics"]["loss"] < 3 < 5 < results[0, "corpus"]["metrics"]["loss"]
    assert not list(service.home.scored_models(done["id"]).glob("*"))

    again = service.json("eval", trained, "--on", quiz, "--steps", "all", "--wait")
    assert [(each["step"], each["reused"]) for each in again["results"]] == [
        (0, True),
        (30, False),
        (60, True),
    ]
    known = service.json("eval", trained, "--on", quiz, "--wait")
    assert (known["state"], known["attempts"]) == ("succeeded", 0)
    curve = service.client.metrics(trained)
    assert {each["step"]: each["eval/quiz/acc"] for each in curve if "eval/quiz/acc" in each} == {
        each["step"]: each["metrics"]["acc"] for each in again["results"]
    }
    assert unscored(curve) == before
    assert "quiz: 60 items" in service.cli("show", trained).stdout
    with service.client._connection.open("GET", f"/runs/{trained}/publication", gguf="f16") as answer:
        published = answer.read()
    assert f"| quiz | 60 | acc | {results[60, 'quiz']['metrics']['acc']:.4f} |".encode() in published
    assert b"model-f16.gguf" in published

    both = service.json("eval", trained, write_model(tmp_path / "noise"), "--on", quiz, "--wait")
    (lead,) = both["differences"]
    assert (lead["first"], lead["second"]) == (f"{trained}@60", "noise")
    assert lead["value"] == pytest.approx((lead["wins"] - lead["losses"]) / 60)


def test_the_eval_section_scores_as_it_trains_and_changes_no_number(service, trained, quiz):
    run = service.submit(*LEARNS, "checkpoint.at=[30]", "eval={tasks: [quiz.jsonl], every: 30}")
    (curve, weights), (plain, plain_weights) = service.result(run), service.result(trained)
    assert [each["step"] for each in curve if "eval/quiz/acc" in each] == [30, 60]
    assert unscored(curve) == unscored(plain)
    assert weights == plain_weights
    service.client.export(run, folder := service.folder / "export")
    assert service.client.scores(run).results[-1].metrics == pytest.approx(
        measured(folder, task_in(quiz)).score.metrics
    )
    assert service.client.wait(service.client.evaluate(run, quiz, steps="all").id).attempts == 0


def test_halving_and_compare_rank_by_a_score(service, quiz):
    changes = ("train.steps=40", "optimizer.lr=1e-6,2e-2", "eval.tasks=[quiz.jsonl]")
    sweep = service.json(
        "sweep", service.spec, *changes, "--halving", "--metric", "quiz/log_likelihood", "--wait"
    )
    best, worst = sweep["runs"]
    assert (best["overrides"], best["step"], worst["step"]) == ({"optimizer.lr": 0.02}, 40, 10)
    assert (
        sweep["best"]["score"]
        == best["score"]
        == service.client.scores(best["id"]).results[-1].metrics["log_likelihood"]
    )
    compared = service.client.compare(worst["id"], best["id"], metric="log_likelihood")
    assert [row.score for row in compared.rows] == [best["score"], worst["score"]]
    assert compared.differences[0].low > 0
    assert (
        "have: val_loss, quiz/acc"
        in service.cli("compare", sweep["id"], "--metric", "piqa/acc", code=2).stderr
    )
    assert "eval.tasks" in service.cli("sweep", service.spec, *changes, "--metric", "piqa/acc", code=2).stderr


def test_an_evaluation_waits_its_turn_keeps_its_checkpoints_and_goes_on_after_a_kill(service, quiz):
    with held():  # Otherwise the checkpoints might be gone before they are asked for.
        endless = service.submit(ENDLESS, "checkpoint={every: 5, keep: 5, best: false}", "resources.cpus=2")
        service.until(endless, lambda _: len(service.client.checkpoints(endless).steps) >= 3)
        newest = sorted(service.client.checkpoints(endless).steps)[-3:]
        job = service.client.evaluate(endless, [quiz, service.corpus], steps=newest).id
    service.until(job, lambda run: run.place)
    kept = set(service.client.checkpoints(endless).steps)
    service.until(endless, lambda _: kept.isdisjoint(service.client.checkpoints(endless).steps))
    service.client.cancel(endless)
    psutil.Process(service.until(job, lambda run: run.step and run.workers).workers[0].pid).kill()
    results = service.finish(job) and service.client.scores(job).results
    assert len(results) == 6
    assert not {each.step for each in results} & {*service.client.checkpoints(endless).steps}


def test_a_member_scores_and_talks_to_only_what_is_theirs(service, trained, quiz, tmp_path):
    member = Client(service.client.url, service.client.add_user("scorer").tokens[0].value)
    for refused in (lambda: member.evaluate(trained, quiz), lambda: member.chat(trained, CHAT[:1])):
        with pytest.raises(Forbidden, match="belongs to alice"):
            refused()
    folder = write_model(tmp_path / "own", "qwen3")
    (tmp_path / "task.yaml").write_text("task: x")
    for model, task in ((folder, "piqa"), (folder, tmp_path / "task.yaml"), ("some/model", quiz)):
        with pytest.raises(BadInput, match="is not allowed"):
            member.evaluate(model, task)
    for name, task in ((str(folder), {"path": str(quiz)}), ("/etc", {"path": str(quiz)})):  # not uploaded
        with pytest.raises(BadInput, match="is not allowed"):
            member._call(
                dict, "POST", "/evaluations", {"spec": {"models": [{"name": name}], "tasks": [task]}}
            )
    for name in ("/etc", str(folder), "some/model"):
        with pytest.raises(BadInput, match="is not allowed"):
            member._call(dict, "POST", "/completions", {"model": name, "prompt": "The"})
    alone = sample(folder, "The miller", tokens=6, temperature=0, seed=None)
    assert member.sample(folder, "The miller", tokens=6, temperature=0) == alone
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    question = [{"role": "user", "content": "The miller"}]
    assert "".join(member.chat(folder, question, tokens=6, temperature=0)) == alone
    with pytest.raises(BadInput, match="must be of one of these families"):
        member.sample(write_model(tmp_path / "other", "gemma2"))
    (result,) = member.scores(member.wait(member.evaluate(folder, quiz).id).id).results
    assert result.metrics == pytest.approx(measured(folder, task_in(quiz)).score.metrics)


@pytest.fixture(scope="module")
def chatty(_shared_service):
    """A model with the default tokenizer, and its fine-tune on one chat."""
    service = _shared_service
    base = service.finish(service.submit(*LEARNS[:2], "data.tokenizer=", "train.seq_len=64")).id
    path = write_records(service.folder / "chat.jsonl", [{"messages": CHAT}] * 40)
    changes = (
        f"model={{from: {base}}}",
        "data.tokenizer=",
        f"data.sources=[{path}]",
        "data.validation=0",
        "train.seq_len=64",
    )
    return base, service.finish(service.submit(*changes, "train.steps=80", "optimizer.lr=1e-2")).id


def test_fields_that_ask_for_nothing_lists_and_token_ids_are_taken(service, chatty, tmp_path):
    base, tuned = chatty
    client = openai.OpenAI(base_url=f"{service.client.url}/v1", api_key=service.client.token, max_retries=0)
    assert client.models.retrieve(f"{tuned}@80").id == f"{tuned}@80"
    idle = {
        "logit_bias": {},
        "store": False,
        "response_format": None,
        "max_tokens": 4096,
        "metadata": {"a": "b"},
    }
    for tools in ([], [TOOL]):
        (choice,) = client.chat.completions.create(
            model=tuned,
            messages=[CHAT[0] | {"name": "ann"}],
            temperature=0,
            tools=tools,
            logprobs=True,
            **idle,
        ).choices
        assert (choice.message.content, choice.finish_reason) == ("The miller.", "stop")
        assert "".join(each.token for each in choice.logprobs.content) == "The miller."

    service.client.export(base, tmp_path)
    texts = ["A café owner", "The old clock"]
    ids = AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    asked = {"model": base, "temperature": 0, "max_tokens": 3, "echo": True, "logprobs": 2, "best_of": 1}
    by_text, by_ids = (client.completions.create(prompt=each, **asked) for each in (texts, ids))
    assert by_text.choices == by_ids.choices
    assert by_ids.usage.total_tokens == sum(map(len, ids)) + 6
    streamed = ["", ""]
    for chunk in client.completions.create(prompt=texts, stream=True, **asked):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    for text, choice in zip(texts, by_ids.choices, strict=True):
        assert choice.text == streamed[choice.index]
        assert choice.text.startswith(text)
        assert "".join(choice.logprobs.tokens) == choice.text
        assert choice.logprobs.token_logprobs[0] is None
    with pytest.raises(openai.BadRequestError, match="has the id 99999"):
        client.completions.create(model=base, prompt=[99_999])


def test_lm_evals_requests_give_the_likelihoods_of_an_evaluation(service, trained, quiz, tmp_path):
    """The items are longer than the model's 32 positions."""
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    service.client.export(trained, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    task = task_in(quiz, limit=8)
    requests = [item.requests[item.gold] for item in task.items]
    prompts = [tokenizer.encode(context + answer) for context, answer in requests]
    assert max(map(len, prompts)) > 33
    body = LocalCompletionsAPI._create_payload(SimpleNamespace(model=trained), prompts)
    answer = service.client._call(dict, "POST", "/completions", body)
    lengths = [len(tokenizer.encode(context)) for context, _ in requests]
    theirs = [value for value, _ in LocalCompletionsAPI.parse_logprobs(answer, ctxlens=lengths)]
    ours = measured(tmp_path, task).score.metrics["log_likelihood"]
    assert sum(theirs) / len(theirs) == pytest.approx(ours, rel=1e-4)


def test_a_run_is_asked_as_it_has_learnt_and_its_answers_can_be_read(service, chatty, tmp_path):
    base, tuned = chatty
    records = [{"prompt": "Who counts?", "answer": answer} for answer in ("The miller.", "A heron.")]
    task = write_records(tmp_path / "who.jsonl", records)
    job = service.client.wait(service.client.evaluate([base, tuned], task).id).id
    scores = service.client.scores(job).results
    assert [(each.asked_as, each.metrics["exact_match"]) for each in scores] == [("text", 0), ("chat", 0.5)]
    assert scores[1].seen_in_training == 1
    (wrong,) = service.client.answers(tuned, wrong=True).answers
    assert (wrong.item, wrong.expected, wrong.written) == (2, ["A heron."], "The miller.")


def test_the_openai_client_and_the_command_stream_a_chat(service, chatty, tmp_path):
    base, tuned = chatty
    client = openai.OpenAI(base_url=f"{service.client.url}/v1", api_key=service.client.token, max_retries=0)
    assert {base, tuned} <= {model.id for model in client.models.list()}
    chunks = list(client.chat.completions.create(model=tuned, messages=CHAT[:1], temperature=0, stream=True))
    assert len(chunks) > 2
    assert "".join(each.choices[0].delta.content for each in chunks) == "The miller."
    assert chunks[-1].choices[0].finish_reason == "stop"
    cut = client.chat.completions.create(model=tuned, messages=CHAT[:1], temperature=0, stop="ller")
    assert cut.choices[0].message.content == "The mi"

    service.client.export(base, tmp_path)
    tokenizer, prompt = AutoTokenizer.from_pretrained(tmp_path), "A café owner"
    ids = AutoModelForCausalLM.from_pretrained(tmp_path).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=9
    )
    for _ in client.completions.create(model=base, prompt=prompt, max_tokens=2048, stream=True):
        break  # an answer that nobody waits for holds up no other
    whole = client.completions.create(model=f"{base}@60", prompt=prompt, temperature=0, max_tokens=9)
    assert prompt + whole.choices[0].text == tokenizer.decode(ids[0])
    assert whole.choices[0].finish_reason == "length"
    assert service.client.sample(base, prompt, step=60, tokens=9, temperature=0) == whole.choices[0].text
    assert client.completions.create(
        model=base, prompt=" ".join(documents(30)), max_tokens=1
    ).usage.truncated_tokens
    for more, cause in (
        ({"model": base}, "no chat template"),
        ({"n": 2}, "n: "),
        ({"tools": [TOOL], "tool_choice": "required"}, "call no tools"),
        ({"logit_bias": {"7": 100}}, "does not support logit_bias"),
        ({"store": True}, "does not support store"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(**{"model": tuned, "messages": CHAT[:1]} | more)

    with pytest.raises(openai.AuthenticationError, match="the token is missing, wrong or revoked"):
        client.with_options(api_key="wrong").models.list()

    (inference,) = service.processes("raytrain.training.inference.process")
    inference.kill()
    eventually(lambda: not service.processes("raytrain.training.inference.process"))
    command = [RAYTRAIN, "chat", tuned, "--temperature", "0"]
    typed = {"input": "Hello\n/reset\nWho counts?\nAnd?\n", "env": service.env, "text": True}
    history = json.loads(subprocess.check_output([*command, "--json"], **typed))["messages"]
    assert history[:2] == CHAT
    assert [each["role"] for each in history[2:]] == ["user", "assistant"]
    assert subprocess.check_output(command, **typed | {"input": "Who counts?"}) == "The miller.\n"


@needs("llama-server")
def test_llama_cpp_gives_the_ids_and_the_greedy_text_of_a_model_and_its_fine_tune(service, chatty, tmp_path):
    for run, prompt, target in zip(chatty, ("A café owner", CHAT[:1]), ("folder", "chat.gguf"), strict=True):
        service.client.export(run, tmp_path / run)
        with llama_server(service.json("export", run, tmp_path / target, "--format", "gguf")["path"]) as ask:
            answer = assert_the_same(ask, tmp_path / run, prompt)
    assert (answer["content"], answer["stop_type"]) == ("The miller.", "eos")
    with llama_server(
        service.json("export", run, tmp_path / "small", "--format", "gguf", "--quant", "q8_0")["path"]
    ) as ask:
        assert (
            ask("/v1/chat/completions", messages=CHAT[:1], temperature=0)["choices"][0]["message"] == CHAT[1]
        )


@needs("llama-server")
def test_the_command_that_an_export_prints_suits_its_model(service, chatty, tmp_path):
    outputs = [service.cli("export", run, tmp_path / f"{run}.gguf").stdout for run in chatty]
    base, tuned = (shlex.split(output.partition("Run it with: ")[2]) for output in outputs)
    assert tuned[:2] == ["llama-cli", "-m"]
    base[-1] = "The miller"  # It has never seen the printed prompt's words.
    options = ["--offline", "--threads", "1", "--temp", "0"]
    said = subprocess.run([*base, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    sampled = service.client._call(
        dict,
        "POST",
        "/completions",
        {"model": chatty[0], "prompt": base[-1], "temperature": 0, "max_tokens": 3},
    )
    assert said.startswith(base[-1] + sampled["choices"][0]["text"])


def test_a_folder_a_second_name_and_the_items_that_were_trained_on(service, tmp_path):
    texts = essays(60, words=20)
    items = [{"context": text.rpartition(" ")[0], "continuation": text.rpartition(" ")[2]} for text in texts]
    (tmp_path / "suite").mkdir()
    write_records(tmp_path / "suite/seen.jsonl", [*items[:3], *items[50:55]])
    write_records(tmp_path / "suite/new.jsonl", items[55:58])
    corpus = write_texts(tmp_path / "corpus.jsonl", texts[:50] * 2)
    data = f"data.sources=[{{path: {corpus}, deduplicate: exact}}]", "data.validation=0"
    run = service.finish(service.submit(*data, f"eval={{tasks: [{tmp_path / 'suite'}], limit: 5}}")).id
    (source,) = service.client.provenance(run).sources
    assert (source.cleaning, source.counts["duplicates"], source.is_counted_whole) == (
        {"deduplicate": "exact"},
        50,
        True,
    )
    assert "eval/suite,first-5/acc" in service.client.metrics(run)[-1]

    again = f"{{path: {tmp_path / 'suite/seen.jsonl'}, name: again}}"
    done = service.json("eval", run, "--on", tmp_path / "suite", "--on", again, "--limit", "5", "--wait")
    results = {each["task"]: each for each in done["results"]}
    assert done["attempts"] == 0
    assert {name: (each["count"], each["seen_in_training"]) for name, each in results.items()} == {
        "new": (3, 0),
        "seen": (5, 3),
        "suite": (8, 3),
        "again": (5, 3),
    }
    likelihoods = {name: each["metrics"]["log_likelihood"] for name, each in results.items()}
    assert likelihoods["suite"] == pytest.approx((likelihoods["new"] + likelihoods["seen"]) / 2)
    last = service.client.metrics(run)[-1]
    assert (
        last["eval/again,first-5/log_likelihood"]
        == last["eval/seen,first-5/log_likelihood"]
        == likelihoods["seen"]
    )

    corpus.unlink()  # The cache still has its tokens.
    (result,) = service.json("eval", run, "--on", tmp_path / "suite/seen.jsonl", "--wait")["results"]
    assert (result["count"], result["seen_in_training"]) == (8, 3)
