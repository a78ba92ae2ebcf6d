"""Chats as people have them: nothing that changes their meaning is left out in silence."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.errors import DataError
from tests.support.previews import seen, seen_in

TAGS = (
    "{% if tools %}[tools]{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
RAIN = {"name": "rain", "parameters": {"type": "object"}}
CALL = {"name": "rain", "arguments": '{"town": 1}'}
WITH_A_CALL = '[tools]rain[user]Q[assistant]⟦rain{"town": 1}$⟧[tool]no[assistant]⟦A$⟧'


def template(text):
    return "train.seq_len=200", f"data.chat_template={text}"


def one(tmp_path, record, text=TAGS, **settings):
    documents, warnings = seen_in(tmp_path, [record], *template(text), **settings)
    return documents[0], *(each.removeprefix("d.jsonl: ") for each in warnings)


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, "[user]Q[assistant]⟦A$⟧"),
        (
            {"instruction": "Q", "input": "I", "output": "A", "text": "# Q\n# I\n# A"},
            "[user]Q\n\nI[assistant]⟦A$⟧",
        ),
        (
            {"instruction": "Q", "context": "C", "response": "A", "category": "qa"},
            "[user]Q\n\nC[assistant]⟦A$⟧",
        ),
        (
            {"instruction": "Q", "output": 4, "system": "S", "history": [["q", "a"]]},
            "[system]S[user]q[assistant]⟦a$⟧[user]Q[assistant]⟦4$⟧",
        ),
        (
            {"system": "S", "conversations": shared(("human", "Q"), ("gpt", "A"))},
            "[system]S[user]Q[assistant]⟦A$⟧",
        ),
        ({"system_prompt": "S", "prompt": "Q", "completion": "A"}, "[system]S[user]Q[assistant]⟦A$⟧"),
        ({"id": 1, "dialogue": [QUESTION, ANSWER], "prompt": "Q"}, "[user]Q[assistant]⟦A$⟧"),
        ([QUESTION, ANSWER], "[user]Q[assistant]⟦A$⟧"),
        (
            {"messages": [QUESTION, ANSWER | {"content": [{"type": "text", "text": t} for t in "AB"]}]},
            "[user]Q[assistant]⟦AB$⟧",
        ),
        (
            {
                "messages": [
                    QUESTION,
                    ANSWER | {"content": "NO", "weight": 0},
                    QUESTION,
                    ANSWER | {"weight": 1},
                ]
            },
            "[user]Q[assistant]NO$[user]Q[assistant]⟦A$⟧",
        ),
        ({"messages": [QUESTION, ANSWER | {"reasoning_content": "R"}]}, "[user]Q[assistant]⟦RA$⟧"),
        ({"messages": [QUESTION, ANSWER | {"content": "A<|endoftext|>"}]}, "[user]Q[assistant]⟦A$⟧"),
        (
            {
                "tools": [{"type": "function", "function": RAIN}],
                "messages": [
                    QUESTION,
                    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
                    {"role": "tool", "tool_call_id": "1", "content": "no"},
                    ANSWER,
                ],
            },
            WITH_A_CALL,
        ),
        (
            {
                "functions": [RAIN],
                "messages": [
                    QUESTION,
                    {"role": "assistant", "function_call": CALL},
                    {"role": "function", "name": "rain", "content": "no"},
                    ANSWER,
                ],
            },
            WITH_A_CALL,
        ),
        (
            {
                "tools": json.dumps([RAIN]),
                "conversations": shared(
                    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "no"), ("gpt", "A")
                ),
            },
            WITH_A_CALL,
        ),
    ],
)
def test_each_form_is_learnt_whole_and_without_a_warning(tmp_path, record, expected):
    assert one(tmp_path, record) == (expected,)


def test_tables_give_the_same_chats(tmp_path):
    def call(**arguments):
        calls = [{"function": {"name": "rain", "arguments": arguments}}]
        return {"messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]}

    records = [call(town=1), call(day=2), {"messages": [QUESTION, ANSWER]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "d.parquet")
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(each["messages"])] for each in records)])
    expected = seen_in(tmp_path, records, *template(TAGS))
    assert [seen(tmp_path / name, *template(TAGS)) for name in ("d.parquet", "d.csv")] == [expected] * 2


def test_instructions_get_the_plain_template_where_there_is_none(tmp_path):
    records = [{"instruction": "Q", "output": "A"}]
    assert seen_in(tmp_path, records, "train.seq_len=64") == (["User:\nQ\n\nAssistant:\n⟦A$⟧"], [])


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        (
            {"messages": [QUESTION, ANSWER], "rejected": "B"},
            'the field "rejected" is not trained on (1 record)',
        ),
        ({"prompt": "Q", "completion": "A", "label": 0}, 'the field "label"'),
        ({"prompt": "Q", "completion": "A", "context": "C"}, 'the field "context"'),
        (
            {"messages": [QUESTION | {"name": "Ann"}, ANSWER]},
            'leaves out the "name" of a message from "user"',
        ),
        ({"messages": [QUESTION, ANSWER | {"mood": "calm"}]}, 'leaves out the "mood"'),
        ({"messages": [QUESTION, ANSWER | {"content": ""}]}, "an answer is empty (1 answer)"),
    ],
)
def test_what_is_not_learnt_is_counted(tmp_path, record, warning):
    _, found = one(tmp_path, record)
    assert warning in found


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": False}, 'its "label" is false'),
        ({"messages": [QUESTION, {"role": "bot", "content": "A"}]}, 'message 2 has the unknown role "bot"'),
        ({"messages": [{"role": "narrator", "content": "N"}, QUESTION, ANSWER]}, 'unknown role "narrator"'),
        ({"messages": [QUESTION, QUESTION]}, "Its roles are: user"),
        ({"messages": [QUESTION, ANSWER | {"weight": 1, "loss_weight": 0}]}, "they disagree"),
        (
            {"messages": [QUESTION, ANSWER | {"content": [{"type": "text", "value": "A", "loss": False}]}]},
            "a weight of its own",
        ),
        ({"messages": [QUESTION, ANSWER | {"reasoning_content": "\ud800"}]}, "half of a surrogate pair"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [QUESTION | {"content": [{"type": "image_url"}]}, ANSWER]}, 'the type "image_url"'),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [CALL | {"arguments": "{"}]}]}, "not valid JSON"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0}]}, "no answer is left.*no answer has a weight"),
    ],
)
def test_what_cannot_be_learnt_is_refused(tmp_path, record, message):
    with pytest.raises(DataError, match=message):
        one(tmp_path, record)


def test_what_a_template_leaves_out_is_refused_or_counted(tmp_path):
    calling = ANSWER | {"content": "I will ask for rain", "tool_calls": [CALL]}
    with pytest.raises(DataError, match=r"d\.jsonl:1: the chat template does not write this tool call"):
        seen_in(tmp_path, [{"messages": [QUESTION, calling]}], "train.seq_len=200")
    few = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    record = {"system": "S", "tools": [RAIN], "messages": [QUESTION, ANSWER | {"reasoning_content": "R"}]}
    _, *warnings = one(tmp_path, record, few)
    assert sorted(warnings) == [
        "no end token follows the answer, so the model cannot learn to stop (1 example)",
        "the chat template does not write the tools (1 example)",
        'the chat template leaves out the "content" of a message from "system" (1 message)',
        'the chat template leaves out the "reasoning_content" of a message from "assistant" (1 message)',
    ]
    with pytest.raises(DataError, match='leaves out or changes the answer "A"'):
        one(tmp_path, {"messages": [QUESTION, ANSWER]}, "{{ messages[0].content }}")


@pytest.mark.parametrize(
    ("turn", "ending", "expected"),
    [
        ("{{ m.content }}[end]", "eos_token", "⟦<think>4</think>4[end]⟧[user]4[end][assistant]⟦4[end]$⟧"),
        (
            "{{ m.content if loop.last else m.content.split('</think>')[-1] }}[end]",
            "eos_token",
            "⟦4[end]⟧[user]4[end][assistant]⟦4[end]$⟧",
        ),
        (
            "{% if m.role == 'assistant' %}:{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}[end]",
            "''",
            ":⟦<think>4</think>4$⟧[end][user]4[end][assistant]:⟦4$⟧[end]",
        ),
    ],
)
def test_the_mask_holds_where_the_same_words_stand_everywhere(tmp_path, turn, ending, expected):
    text = "{% for m in messages %}[{{ m.role }}]" + turn + "{% endfor %}"
    text += "{{ '[assistant]' if add_generation_prompt else " + ending + " }}"
    messages = [each | {"content": "4"} for each in (QUESTION, ANSWER) * 2]
    messages[1]["content"] = "<think>4</think>4"
    assert one(tmp_path, {"messages": messages}, text)[0] == f"[user]4[end][assistant]{expected}"
    messages[1]["weight"] = 0
    unweighted = expected.replace("⟦", "", 1).replace("⟧", "", 1)
    assert one(tmp_path, {"messages": messages}, text)[0] == f"[user]4[end][assistant]{unweighted}"
