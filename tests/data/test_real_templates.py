"""The chat templates of published models, from the collection that TRL ships."""

import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from raytrain.data.cache.documents import document_of
from raytrain.data.cache.packing import mark_examples
from raytrain.data.sources.pieces import Example, Piece
from raytrain.data.tokenizers.answers import turn_end_ids
from raytrain.data.tokenizers.store import load_pretrained, train_bpe
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError
from tests.support.samples import documents

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SPECIAL = r"<[|｜][^<>\s'\"]*>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
# What ends a turn, and whether the template writes reasoning and tool calls.
MODELS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", False, False),
    "deepseekv3": ("<｜end▁of▁sentence｜>", False, True),
    "gemma3": ("<end_of_turn>", False, False),
    "gemma4_v10": ("<turn|>", True, True),
    "gptoss": ("<|return|>", True, True),
    "lfm2_2_5": ("<|im_end|>", True, True),
    "llama3": ("<|eot_id|>", False, False),
    "llama3_1": ("<|eot_id|>", False, True),
    "llama3_1_v2": ("<|eot_id|>", False, False),
    "mistral": ("<|endoftext|>", False, False),
    "mistral_large_4": ("<|endoftext|>", True, True),
    "nemotron_3_nano": ("<|im_end|>", True, True),
    "olmo3_instruct": ("<|im_end|>", False, True),
    "phi3": ("<|end|>", False, False),
    "phi4_mini": ("<|end|>", False, False),
    "qwen2_5": ("<|im_end|>", False, True),
    "qwen3": ("<|im_end|>", True, True),
    "qwen3_training": ("<|im_end|>", True, True),
    "qwen3_5_think": ("<|im_end|>", True, True),
    "qwen3_coder": ("<|im_end|>", False, True),
    "smollm2": ("<|im_end|>", False, False),
}
SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "d"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "GIVEN0", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "rain", "arguments": {"town": "SAID3"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


OPENING = [turn("system", "GIVEN1"), turn("user", "GIVEN2")]
LAST = [turn("assistant", "SAID1"), turn("user", "GIVEN3"), turn("assistant", "SAID2")]
RESULT = turn("tool", "GIVEN4", tool_call_id="call00001", name="rain")
# Templates read either name, and transformers 5.17 does not yet fill in one from the other.
REASONING = {"reasoning_content": "SAID4", "thinking": "SAID4"}
CHATS = {
    "turns": ([*OPENING, *LAST], None),
    "reasoning": ([*OPENING, *(m | REASONING if "SAID" in m["content"] else m for m in LAST)], None),
    "tool": ([*OPENING, turn("assistant", "", tool_calls=[CALL]), RESULT, *LAST], TOOLS),
}


@pytest.fixture(scope="module")
def vocabulary():
    return train_bpe([*documents(50), "assistant user system SAID GIVEN \n\n" * 20], 400).definition


@pytest.mark.parametrize("model", MODELS)
def test_the_ids_are_transformers_and_only_the_answers_have_a_loss(model, vocabulary, tmp_path):
    template, (end, writes_reasoning, writes_calls) = (FOLDER / f"{model}.jinja").read_text(), MODELS[model]
    backend = Tokenizer.from_str(vocabulary)
    backend.add_special_tokens(sorted(set(re.findall(SPECIAL, template))))
    stock = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", bos_token="<s>")
    stock.chat_template = template
    stock.save_pretrained(tmp_path)
    tokenizer = load_pretrained(str(tmp_path))
    stops = stock.convert_ids_to_tokens(turn_end_ids(tokenizer))
    assert stops[0] == end
    for name, (messages, tools) in CHATS.items():
        pieces, notes = [Piece("", True, True, example=Example(messages, 0, False, tools))], Counter()
        if name == "tool" and not writes_calls:
            with pytest.raises(DataError, match=r"does not write this tool call|fails on the chat"):
                mark_examples(tokenizer, pieces, 4000, 2, notes)
            continue
        found = document_of(
            mark_examples(tokenizer, pieces, 4000, 2, notes)[0].ids, encoder_of(tokenizer).decode
        )
        if (model, name) != ("deepseekv3", "tool"):  # it takes arguments only as JSON text
            assert found.ids == stock.apply_chat_template(messages, tools, return_dict=False)
        answers = [each.text for each in found.stretches if each.has_loss]
        assert len(answers) == sum(message["role"] == "assistant" for message in messages)
        assert re.findall(r"SAID\d", found.trained) == re.findall(r"SAID\d", found.text)
        assert {"SAID1", "SAID2", *(["SAID3"] * (name == "tool"))} <= set(
            re.findall(r"SAID\d", found.trained)
        )
        assert not re.search(r"GIVEN|user|system|header|im_start", found.trained, re.IGNORECASE)
        assert all(each.rstrip().endswith((*stops, "<|end|>")) for each in answers)
        if name == "reasoning":
            is_told = any("reasoning_content" in note.text for note in +notes)
            assert ("SAID4" in answers[-1], is_told) == (writes_reasoning, found.text.count("SAID4") < 2)
