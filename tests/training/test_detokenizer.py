"""Generated ids become whole characters, wherever the prompt and the answer end."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast

from raytrain.data.tokenizers.store import load_pretrained
from raytrain.training.inference import process
from raytrain.training.inference.detokenizer import Detokenizer
from raytrain.types.inference import Question
from tests.support.models import write_model

PROMPT = "河边的小村里住着一"
ANSWER = "位老人 a 🙂é"


def byte_fallback():
    pieces = ["▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(params=[byte_fallback, byte_level])
def tokenizer(request):
    return request.param()


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT + "a", PROMPT + "é", "a\ufffd"])
def test_an_answer_that_is_cut_anywhere_has_its_whole_characters(tokenizer, prompt):
    ids = tokenizer.encode(ANSWER).ids
    for count in range(len(ids) + 1):
        text = Detokenizer(tokenizer, tokenizer.encode(prompt).ids).text_of(ids[:count])
        assert text == ANSWER.encode()[:count].decode(errors="ignore")


def test_a_stray_byte_spoils_no_other_character_and_a_first_space_stays(tokenizer):
    ids = tokenizer.encode(" 老人").ids
    with_stray_byte = [*ids[:4], ids[2], *ids[4:]]
    assert Detokenizer(tokenizer, tokenizer.encode(PROMPT).ids).text_of(with_stray_byte) == " 老\ufffd人"


@pytest.mark.parametrize("prompt", [PROMPT, [{"role": "user", "content": PROMPT}]])
def test_the_api_answers_with_none_of_the_prompt(tokenizer, prompt, monkeypatch):
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}")
    monkeypatch.setattr(process, "positions_of", lambda model: 20)
    monkeypatch.setattr(process, "next_ids", lambda *arguments: iter(tokenizer.encode(ANSWER).ids))
    replies = process.answer(None, wrapped, Question(prompt, 8, 0, 1, None, []))
    assert "".join(reply.text for reply in replies) == "位老"


def test_an_added_token_decodes_as_it_is():
    tokenizer = byte_level()
    tokenizer.add_tokens(["Zürich", "São Paulo", "東京"])
    text = "Zürich, São Paulo, 東京 and Zü."
    assert Detokenizer(tokenizer, []).text_of(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(("family", "loader"), [("llama", AutoTokenizer), ("qwen2", PreTrainedTokenizerFast)])
def test_so_it_does_for_transformers_on_an_export(tmp_path, family, loader):
    """For qwen2, AutoTokenizer takes that family's decoder, whatever the files say."""
    own = GPT2Tokenizer(vocab=byte_level().get_vocab(), merges=[])
    own.add_tokens(["Zürich"])
    own.save_pretrained(tmp_path / "own")
    exported = loader.from_pretrained(
        write_model(tmp_path / "model", family, load_pretrained(str(tmp_path / "own")))
    )
    ids = exported.encode("In Zürich, é.")
    assert ids == own.encode("In Zürich, é.")
    assert exported.decode(ids) == "In Zürich, é."
