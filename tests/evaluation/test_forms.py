"""The forms of a task's records, their joins, and folders of tasks."""

import json

import pytest
from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import train_bpe
from raytrain.errors import DataError
from raytrain.evaluation.encoding import encode
from raytrain.evaluation.tasks import Item, loaded
from tests.support.models import task_in, tasks_in
from tests.support.samples import questions, write_records, write_texts

PLAIN = [
    {"query": "Ice is", "choices": ["cold", "hot"], "gold": 0},
    {"query": "Fire is", "choices": ["cold", "hot"], "gold": 1},
]


def task_of(tmp_path, records, keys=(), **settings):
    return task_in(write_records(tmp_path / "task.jsonl", records), keys, **settings)


@pytest.mark.parametrize(
    ("form", "keys"),
    [
        (lambda q, a, b, n: {"input": q, "target_scores": {a: 1 - n, b: n}}, {}),
        (lambda q, a, b, n: {"text": q, "choices": [a, b], "gold": n}, {}),
        (lambda q, a, b, n: {"query": q, "choices": [f" {a}", f" {b}"], "gold": n}, {}),
        (lambda q, a, b, n: {"question": q, "choice0": a, "choice1": b, "label": n, "id": "x"}, {}),
        (lambda q, a, b, n: {"goal": q, "sol1": a, "sol2": b, "label": n}, {}),
        (lambda q, a, b, n: {"question": q, "option1": a, "option2": b, "answer": str(n + 1)}, {}),
        (lambda q, a, b, n: {"Question": q, "A": a, "B": b, "C": "", "Answer": "AB"[n]}, {}),
        (lambda q, a, b, n: {"question": q, "options": [a, b], "answer": [a, b][n]}, {}),
        (
            lambda q, a, b, n: {
                "question": q,
                "choices": {"text": [a, b], "label": ["X", "Y"]},
                "answerKey": "XY"[n],
            },
            {},
        ),
        (lambda q, a, b, n: {"question": q, "choices": str([a, b]), "gold": f"{n}.0"}, {}),
        (
            lambda q, a, b, n: {"s": q, "x": a, "y": b, "k": n},
            {"query": "s", "choices": ["x", "y"], "gold": "k"},
        ),
        (lambda q, a, b, n: {"noun": q[:-3], "choices": [a, b], "gold": n}, {"query": "{noun} is"}),
        (lambda q, a, b, n: PLAIN[n] | {"why": "It is so by nature."}, {"ignore": "why"}),
    ],
)
def test_each_way_to_write_choices_gives_the_same_task(tmp_path, form, keys):
    records = [form(each["query"], *each["choices"], each["gold"]) for each in PLAIN]
    assert task_of(tmp_path, records, keys) == task_of(tmp_path, PLAIN)


def test_winogrande_chooses_among_contexts(tmp_path):
    options = ["It fell as the cup", "It fell as the jug"]
    expected = [(option, " was thin.") for option in options]
    for record in (
        {"context_options": options, "continuation": "was thin.", "gold": 1},
        {"sentence": "It fell as _ was thin.", "option1": "the cup", "option2": "the jug", "answer": "2"},
    ):
        (item,) = task_of(tmp_path, [record]).items
        assert (item.requests, item.gold) == (expected, 1)


@pytest.mark.parametrize(
    ("context", "answer", "keys", "expected"),
    [
        ("河边有两条", "鱼", {}, "鱼"),
        ("答案：", "B", {}, "B"),
        ("我有3", "只猫", {}, "只猫"),
        ("แมวกิน", "ปลา", {}, "ปลา"),
        ("고양이가", "잔다", {}, " 잔다"),
        ("Cat in Chinese is", "猫", {}, " 猫"),
        ("Answer:\n", "yes", {}, "yes"),
        ("Answer: ", " yes", {}, "yes"),
        ("Hello", ", world", {}, ", world"),
        ("It weighs", ".5 kg", {}, " .5 kg"),
        ("河边有两条", "鱼", {"delimiter": " "}, " 鱼"),
        ("a lant", "ern", {"delimiter": ""}, "ern"),
    ],
)
def test_a_space_stands_only_where_the_text_needs_one(tmp_path, context, answer, keys, expected):
    for record in (
        {"context": context, "continuation": answer},
        {"query": context, "choices": [answer, answer], "gold": 0},
    ):
        assert task_of(tmp_path, [record], keys).items[0].requests[0] == (context, expected)


def test_a_join_that_departs_from_lm_eval_is_said(tmp_path):
    path = write_records(
        tmp_path / "a.jsonl", [*PLAIN, {"query": "有两条", "choices": ["鱼", "猫"], "gold": 0}]
    )
    assert tasks_in(path)["a"].departures == [
        "In 1 item, the text needs no space before an answer. lm-eval would add one."
    ]
    assert tasks_in(path, limit=2)["a"].departures == []


def test_numbers_among_the_choices_keep_their_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"query": "Which?", "choices": [1.10, 1.1, 1e3, 7], "gold": 0}')
    (tmp_path / "a.csv").write_text('query,choices,gold\nWhich?,"[1.10, 1.1, 1e3, 7]",0\n')
    for name in ("a.jsonl", "a.csv"):
        assert [answer for _, answer in task_in(tmp_path / name).items[0].requests] == [
            " 1.10",
            " 1.1",
            " 1e3",
            " 7",
        ]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([PLAIN[0], PLAIN[1] | {"passage": "Heat."}], r':2: the field "passage" would not be scored'),
        ([PLAIN[0] | {"story": "It was a cold day."}], 'the field "story" would not be scored'),
        (
            [{"premise": "Ice is", "question": "cause", "choices": ["a", "b"], "gold": 0}],
            'the field "premise"',
        ),
        ([{"word": "ice", "choices": ["a", "b"], "gold": 0}], 'the field "word"'),
        ([{"text": "A fine film.", "label": 1}], r'the field "label" would not be scored.*column: text'),
        ([{"text": "Ice is", "choices": ["a", "b"]}], "of no known form"),
        ([each | {"query": ""} for each in PLAIN], '"query" is empty in every record'),
        ([{"text": "", "words": "Some other text is here."}], '"text" is empty'),
        ([{"input": "Ice is", "target_scores": {"cold": 1, "hard": 1}}], "must give 1 to one choice"),
        ([{"question": "1 + 1 is", "choices": ["1", "2", "3"], "answer": 2}], "can be read in several ways"),
        ([{"question": "Ice is", "choices": ["a", "b"], "label": n} for n in (0, 2)], r":2: label is 2"),
    ],
)
def test_what_would_be_dropped_or_guessed_is_refused(tmp_path, records, message):
    with pytest.raises(DataError, match=message):
        task_of(tmp_path, records)


def test_records_past_the_limit_settle_how_the_answers_count(tmp_path):
    records = [{"question": "Ice is", "choices": ["cold", "hot"], "label": label} for label in (1, 1, 2)]
    assert [item.gold for item in task_of(tmp_path, records, limit=2).items] == [0, 0]
    assert [item.gold for item in task_of(tmp_path, records[:2], {"gold_is": "from_0"}).items] == [1, 1]


def test_a_copy_with_its_choices_in_another_order_is_no_shot(tmp_path):
    records = [*PLAIN, {"query": "Ice is", "choices": ["wet", "cold"], "gold": 1}]
    for seed in range(5):
        contexts = [item.requests[0][0] for item in task_of(tmp_path, records, shots=1, seed=seed).items]
        assert contexts == ["Fire is hot\n\nIce is", "Ice is cold\n\nFire is", "Fire is hot\n\nIce is"]


def test_a_token_across_the_join_is_scored_and_all_choices_begin_at_one_place():
    tokenizer = Tokenizer.from_str(train_bpe(["a lantern near the mill"] * 9, 400).definition)
    items = [
        Item([("a lant", "ern near")]),
        Item([("a lant", "ern"), ("a lant", " mill")]),
        Item([("a", " lantern")]),
    ]
    task = loaded("choices", items, 64)
    encoded = encode(task, tokenizer, 0, 64, 0)
    scored = {int(tree.spans[0]): tokenizer.decode(tree.targets.tolist()) for tree in encoded.trees}
    assert [scored[number] for number in range(4)] == [" lantern near", " lantern", " lant mill", " lantern"]
    assert (encoded.joined_in_a_token, task.version) == (2, 2)
    assert loaded("choices", items[2:], 64).version == 1


def test_a_folder_has_a_task_for_each_file_and_a_limit_counts_for_each(tmp_path):
    (tmp_path / "suite/more").mkdir(parents=True)
    for name, count in (("a", 9), ("b", 2), ("more/a", 7)):
        write_records(tmp_path / f"suite/{name}.jsonl", questions(count, count))
    for path, expected in (
        ("suite", {"a.jsonl": 5, "b": 2, "more_a.jsonl": 5}),
        ("suite/*.jsonl", {"a": 5, "b": 2}),
    ):
        assert {
            name: len(read.task.items) for name, read in tasks_in(tmp_path / path, limit=5).items()
        } == expected
    write_texts(tmp_path / "suite/prose.jsonl", ["Some text.", "More text."])
    with pytest.raises(DataError, match="have no mean"):
        tasks_in(tmp_path / "suite")


def test_a_folder_with_one_item_in_each_file_is_one_task(tmp_path):
    for number, record in enumerate(PLAIN):
        (tmp_path / f"{number}.json").write_text(json.dumps(record))
        (tmp_path / f"{number}.txt").write_text(record["query"])
    assert [len(task_in(tmp_path / pattern).items) for pattern in ("*.json", "*.txt")] == [2, 2]
