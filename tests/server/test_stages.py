"""Runs that wait for other runs' models, and files of several stages. Only the weights are made up."""

import json

import pytest

from raytrain import BadInput, Client, SpecError
from raytrain.artifacts.card import model_card
from raytrain.artifacts.checkpoints import seal
from raytrain.control.models import checkpointing, provenance
from raytrain.control.models.training_overlap import OverlapCounter
from raytrain.control.runs import dependencies
from raytrain.control.runs.preparation import Preparation
from raytrain.control.specs import spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import train_bpe
from raytrain.errors import RaytrainError
from raytrain.spec.configs import config_of
from raytrain.spec.yaml_text import write_yaml
from raytrain.store.attempts import Report
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import ClusterView, MachineType
from tests.support.local_cache import cache_of
from tests.support.samples import chats, documents, preferences, write_corpus, write_records
from tests.support.service import eventually
from tests.support.serving import served

TRAIN = {"steps": 20, "seq_len": 512, "batch_size": 2}


@pytest.fixture
def client(home, store):
    return Client(served(home), home.token)


@pytest.fixture
def stages(tmp_path):
    write_corpus(tmp_path / "corpus.txt", 50)
    write_records(tmp_path / "chats.jsonl", chats(20))
    write_records(tmp_path / "pairs.jsonl", preferences(20))
    write_records(tmp_path / "quiz.jsonl", [{"prompt": "Sky?", "answer": "Blue"}])
    first = {"sources": ["corpus.txt"], "tokenizer": "bytes"}
    return [
        {"name": "base", "model": {"layers": 1, "hidden": 32}, "data": first, "train": TRAIN},
        {
            "name": "chat",
            "model": {"from": "base@best"},
            "data": {"sources": ["chats.jsonl"]},
            "train": TRAIN,
        },
        {
            "name": "tuned",
            "model": {"from": "chat"},
            "dpo": {},
            "data": {"sources": ["pairs.jsonl"]},
            "train": TRAIN,
        },
        {"name": "score", "models": ["chat", "tuned"], "tasks": ["quiz.jsonl"]},
    ]


@pytest.fixture
def file_of(tmp_path):
    def write(stages):
        path = tmp_path / "stages.yaml"
        path.write_text("".join(f"---\n{write_yaml(stage)}" for stage in stages) + "---\n")
        return path

    return write


@pytest.fixture
def submit(client, stages, file_of):
    def by_name(*overrides, given=None):
        found = client.submit_stages(file_of(given or stages), overrides)
        return {stage.run.name: stage.run.id for stage in found}

    return by_name


@pytest.fixture
def prepare(home, store):
    preparation = Preparation(home, store, cache_of(home, store))

    def until_it_is_queued(run):
        dependencies.advance(store)
        eventually(lambda: preparation.advance() or store.runs.state(run) != "preparing", 60, 0.01)
        assert store.runs.state(run) == "queued", store.views.get(run).reason

    return until_it_is_queued


@pytest.fixture
def train(home, store, prepare):
    """Its best step is 10, and its last is that of its spec."""

    def to_its_end(run, **metrics):
        prepare(run)
        attempt = store.attempts.start(run, "worker", [Slot("node", 1)], "here")
        spec = spec_of(store, run)
        config = config_of(spec, 256) | {"model_type": spec.model.family}
        for step in (10, spec.last_step):
            store.attempts.report(
                attempt, Report(step, step, step, [{"step": step, "loss": 1.0, **metrics}], [])
            )
            staged = checkpointing.staged(home, attempt, step)
            staged.mkdir(parents=True)
            for name in ("model.safetensors", "optimizer.safetensors", "generation_config.json"):
                (staged / name).write_text(f"{run} at {step}")
            (staged / "config.json").write_text(json.dumps(config))
            seal(staged, step, 10)
            checkpointing.commit(home, store, attempt, step)
        store.attempts.close(attempt, Outcome.FINISHED, None, 0)
        store.runs.transition(run, Trigger.SUCCEED, None)

    return to_its_end


def weights_given_to(home, store, run, role="base_model"):
    model = getattr(DataPlan.from_json(store.runs.data_plan(run)), role)
    return (home.base_models / model / "model.safetensors").read_text()


def test_each_stage_waits_and_then_takes_the_end_or_the_best_step(home, store, client, stages, submit, train):
    runs = submit(given=stages[::-1])
    assert list(runs) == ["base", "chat", "tuned", "score"]
    waiting = client.show(runs["tuned"])
    assert waiting.reason == f"waiting for the end of {runs['chat']}"
    assert waiting.parameters == client.show(runs["base"]).parameters
    assert client.show(runs["score"]).after == [runs["chat"], runs["tuned"]]
    assert [str(each) for each in client.provenance(runs["tuned"]).lineage] == [
        f"chat ({runs['chat']}), at its end",
        f"base ({runs['base']}), at its best step",
    ]
    client.set_priority(runs["chat"], "high")
    for name in ("base", "chat", "tuned"):
        train(runs[name])
    assert weights_given_to(home, store, runs["chat"]) == f"{runs['base']} at 10"
    assert weights_given_to(home, store, runs["tuned"]) == f"{runs['chat']} at 20"
    assert client.show(runs["chat"]).spec["priority"] == "high"
    assert [client.show(runs[name]).spec["optimizer"]["lr"] for name in ("chat", "tuned")] == [3e-3, 6e-5]
    made_by = provenance.shareable(provenance.of(home, store, runs["tuned"]))
    card = model_card(store.views.detail(runs["tuned"]), 20, made_by=made_by)
    assert "- It starts from chat, at step 20.\n- chat starts from base, at step 10.\n" in card


def test_a_second_submit_runs_only_what_has_changed(store, submit, train, tmp_path):
    def new_in(runs):
        return [name for name, run in runs.items() if run != first[name]]

    first = submit()
    assert submit("*:priority=high", "base:note=again") == first
    for name in ("base", "chat", "tuned"):
        train(first[name])
    assert submit() == first
    assert new_in(submit("dpo.beta=0.3")) == ["tuned", "score"]
    (tmp_path / "chats.jsonl").touch()
    assert submit() == first
    write_records(tmp_path / "quiz.jsonl", [{"prompt": "Sea?", "answer": "Blue"}])
    assert new_in(submit()) == ["score"]
    write_records(tmp_path / "chats.jsonl", chats(20, seed=1))
    assert new_in(submit()) == ["chat", "tuned", "score"]
    assert len(store.views.search()) == 4 + 2 + 1 + 3


def test_a_stage_runs_again_when_a_module_that_it_imports_changes(stages, submit, tmp_path):
    (tmp_path / "own.py").write_text("def patch(model): ...\n")
    stages[0]["model"]["patch"] = "own.py:patch"
    first = submit()
    (tmp_path / "unrelated.py").write_text("x = 1\n")
    assert submit() == first
    (tmp_path / "own.py").write_text("def patch(model): return model\n")
    assert set(submit().values()).isdisjoint(first.values())


def test_a_failed_stage_says_what_it_holds_up_and_its_retry_frees_them(store, client, submit, train):
    runs = submit()
    store.runs.transition(runs["base"], Trigger.FAIL, "a fault")
    for _ in range(3):
        dependencies.advance(store)
    later = [runs[name] for name in ("chat", "tuned", "score")]
    assert client.show(runs["base"]).holds_up == later
    assert client.show(runs["chat"]).reason == f"it waited for run {runs['base']}, which failed: a fault"
    client.retry(runs["base"])
    assert [client.show(run).state for run in later] == ["preparing"] * 3
    assert submit() == runs
    train(runs["base"])
    train(runs["chat"])


def test_a_model_that_is_waited_for_cannot_be_removed(client, submit, train, prepare):
    runs = submit()
    train(runs["base"])
    with pytest.raises(RaytrainError, match=f"{runs['chat']} waits to take the model"):
        client.remove(runs["base"])
    prepare(runs["chat"])
    client.remove(runs["base"])
    assert "removed" in client.provenance(runs["chat"]).lineage[0].name


def test_a_fork_and_a_student_wait_too_and_a_students_fork_needs_no_teacher(
    home, store, client, stages, submit, train, prepare
):
    base = stages[0]
    longer = base | {"name": "longer", "checkpoint": {"from": "base"}, "train": TRAIN | {"steps": 30}}
    student = base | {
        "name": "student",
        "data": {"sources": ["corpus.txt"]},
        "distill": {"teacher": "longer"},
    }
    runs = submit(given=[base, longer, student])
    for run in runs.values():
        train(run)
    assert client.show(runs["longer"]).parent_step == 20
    assert weights_given_to(home, store, runs["student"], "teacher") == f"{runs['longer']} at 30"
    assert len({client.provenance(run).tokenizer for run in runs.values()}) == 1
    assert submit(given=[base, longer, student]) == runs
    client.remove(runs["longer"])
    fork = client.fork(runs["student"], ["train.steps=40", "distill.weight=0.9"]).id
    prepare(fork)
    assert weights_given_to(home, store, fork, "teacher") == f"{runs['longer']} at 30"


def test_a_student_is_warned_of_held_out_text_that_its_teacher_has_seen(client, stages, submit, train):
    base = stages[0]
    data = base["data"] | {"validation": 0.3}
    runs = submit(given=[base, base | {"name": "student", "data": data, "distill": {"teacher": "base"}}])
    for run in runs.values():
        train(run)
    warnings = [each.message for each in client.show(runs["student"]).events if each.kind == "warning"]
    assert any(each.startswith(f"{runs['base']} held out another part") for each in warnings)


def test_items_are_looked_for_in_the_text_of_earlier_stages_too(home, store, submit, train):
    runs = submit()
    for name in ("base", "chat", "tuned"):
        train(runs[name])
    quoted = max(documents(50), key=len)
    texts = {"quiz": [(quoted, ""), ("Nothing of the kind stands in any of the three files. " * 2, "")]}
    assert OverlapCounter(home, store, texts).of(runs["tuned"]).items == {"quiz": 1}


def test_a_sweep_of_a_later_stage_shares_the_earlier_ones(store, client, stages, file_of, submit, caplog):
    assert client.sweep(file_of(stages), {"dpo.beta": [0.1, 0.3]}, approve=lambda _: False) is None
    assert not store.views.search()
    sweep = client.sweep(file_of(stages), {"dpo.beta": [0.1, 0.3]}, seeds=2)
    runs = submit()
    assert [member.after for member in sweep.runs] == [[runs["chat"]]] * 4
    assert len(store.views.search()) == 4 + 4
    assert "leaves them out: score" in caplog.text
    with pytest.raises(BadInput, match="one stage that trains, and not base, tuned"):
        client.sweep(file_of(stages), {"dpo.beta": [0.1, 0.3], "base:train.steps": [5, 6]})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "base:model={from: tuned}",
            "stage base: model.from: the stages wait in a circle: base needs tuned needs chat needs base",
        ),
        ("chat:model.from=chat", "circle: chat needs chat"),
        ("chat:model.from=score", "the stage score only scores"),
        ("chat:model.from=base@5", "a stage gives its end, or its best step as base@best"),
        ("base:data.validation=0", r"stages\.yaml:\d+: stage chat: model.from: base will have no best step"),
        ("chat:model.hidden=64", "stage chat: model.hidden: that of model.from is 32"),
        ("tuned:train={steps: 1, seq_len: 1M, batch_size: 1}", "stage tuned: model: a worker needs about"),
        (
            "tuned:data.sources=[chats.jsonl]",
            "stage tuned: data.sources.0: .*dpo needs `chosen` and `rejected`",
        ),
        ("tuned:checkpoint.from=chat", "stage tuned: dpo: a fork keeps the reference"),
        ("train.steps=5", "say which stage it is for, as in tuned:train.steps=5"),
        ("other:train.steps=5", "no stage has that name"),
    ],
)
def test_a_bad_stage_is_refused_by_name_and_none_is_queued(store, submit, override, message):
    store.cluster.set_view(ClusterView(machine_types=[MachineType(4, 0, None, None, 1, memory_bytes=2**31)]))
    with pytest.raises(BadInput, match=message):
        submit(override)
    assert not store.views.search()


def test_a_tie_is_refused_at_the_submit(store, submit, tmp_path):
    write_records(
        tmp_path / "pairs.jsonl", [*preferences(5), {"prompt": "Sky?", "chosen": "A", "rejected": "A"}]
    )
    with pytest.raises(SpecError, match=r"pairs\.jsonl.*6: its two answers are equal"):
        submit()
    assert not store.views.search()


def test_a_teacher_with_another_tokenizer_is_refused_at_the_submit(store, stages, submit, train, tmp_path):
    base = stages[0]
    folder = tmp_path / "teacher"
    folder.mkdir()
    (folder / "tokenizer.json").write_text(train_bpe(documents(20), 300).definition)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = {"model_type": "llama", "vocab_size": 300, "max_position_embeddings": 512, **shape}
    (folder / "config.json").write_text(json.dumps(config))

    def refuse(teacher, tokenizer):
        data = base["data"] | {"tokenizer": tokenizer}
        with pytest.raises(
            SpecError, match=r"stage student: distill\.teacher: its tokenizer is not the student's"
        ):
            submit(given=[base, base | {"name": "student", "data": data, "distill": {"teacher": teacher}}])

    refuse("./teacher", "bytes")
    refuse("base", {"train": 300})
    refuse("base", "./teacher")
    assert not store.views.search()
    train(submit()["base"])
    refuse("base", {"train": 300})


def test_a_member_reaches_only_their_own_runs(api, as_user, values, upload):
    theirs = api.post("/runs", json={"spec": values, "owner": "bob"}).json()["id"]
    eve = as_user("eve")
    values["data"]["sources"] = [upload(eve, {"a.txt": "Some text. " * 50}) + "/a.txt"]
    own = eve.post("/runs", json={"spec": values}).json()["id"]
    for section in (
        {"model": {"from": theirs}},
        {"checkpoint": {"from": theirs}},
        {"distill": {"teacher": theirs}},
        {"models": [theirs], "tasks": values["data"]["sources"]},
    ):
        spec = {"name": "second"} | (
            section if "models" in section else values | section | {"name": "second"}
        )
        answer = eve.post("/pipelines", json={"stages": [{"spec": values}, {"spec": spec}]})
        assert "belongs to bob" in answer.json()["error"]
    for teacher in ("/etc", "org/model", f"stored:run-{theirs}-20"):
        for start in ({}, {"checkpoint": {"from": own}, "train": values["train"] | {"steps": 40}}):
            answer = eve.post("/runs", json={"spec": values | start | {"distill": {"teacher": teacher}}})
            assert "distill.teacher" in answer.json()["error"]
    for change in ({"model": {"from": "org/model"}}, {"stop": {"file": "/etc/passwd"}}):
        answer = eve.post("/runs", json={"spec": values | change, "after": [own]})
        assert "is not allowed" in answer.json()["error"]
    assert len(api.get("/runs").json()) == 2


def test_an_evaluation_of_a_run_that_is_not_over_waits_for_it(client, submit, tmp_path):
    base = submit()["base"]
    assert client.evaluate(base, tmp_path / "quiz.jsonl", steps="best").after == [base]


@pytest.mark.parametrize(
    ("accuracy", "margin", "chosen", "code"),
    [
        (0.9, 1, 0.1, "preferences_learnt"),
        (0.5, 0, 0, "preferences_not_learnt"),
        (1, 12, -3, "preferences_overdone"),
    ],
)
def test_dpo_is_judged_by_its_rewards(client, submit, train, accuracy, margin, chosen, code):
    runs = submit()
    for name in ("base", "chat"):
        train(runs[name])
    train(
        runs["tuned"],
        val_loss=3,
        val_reward_accuracy=accuracy,
        val_reward_margin=margin,
        reward_chosen=chosen,
    )
    diagnosis = client.diagnosis(runs["tuned"])
    assert {finding.code for finding in diagnosis.findings} - {"too_short"} == {code}
    assert "perplexity" not in [reading.metric for reading in diagnosis.readings]


def test_a_sweep_of_beta_ranks_by_reward_accuracy_and_never_by_the_loss(
    client, stages, file_of, submit, train
):
    runs = submit()
    for name in ("base", "chat"):
        train(runs[name])
    sweep = client.sweep(file_of(stages), {"dpo.beta": [0.1, 0.5]})
    for member in sweep.runs:
        is_low = member.overrides["dpo.beta"] == 0.1
        train(member.id, val_loss=0.6 if is_low else 0.3, val_reward_accuracy=0.9 if is_low else 0.7)
    sweep = client.show_sweep(sweep.id)
    assert (sweep.metric, sweep.best.overrides, sweep.best.score) == (
        "val_reward_accuracy",
        {"dpo.beta": 0.1},
        0.9,
    )
    assert "their dpo.beta differs" in client.compare(sweep.id, metric="val_loss").verdict.message
