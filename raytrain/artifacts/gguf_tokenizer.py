"""A tokenizer as GGUF's fields. llama.cpp splits texts by its own code, so a way that it lacks is refused."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from raytrain.errors import BadInput
from raytrain.utils.splits import SPLIT_PATTERN

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way to split, by its steps and by whether a whole word skips the merges.
_SPLITS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_CONTRACTIONS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
    ((SPLIT_PATTERN, "bytes"), False): "qwen35",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_SPELL_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_NO_MERGE = "\x01 \x01"  # llama.cpp needs one, and no byte is spelt like this


def add_tokenizer(
    writer: GGUFWriter, folder: Path, rows: int, stop_ids: list[int], chats: Sequence[str]
) -> None:
    """The model may have more rows than it has tokens. A chat model is set up for the ids of its `chats`."""
    if not (folder / "tokenizer.json").exists():
        raise BadInput("it has no tokenizer")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    definition = json.loads(tokenizer.to_str())
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    model = definition["model"]
    added = {each["id"]: each for each in definition["added_tokens"]}
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise BadInput(f"its tokenizer is a {model['type']} of a kind that is not written")
    stripping = [each["content"] for each in added.values() if each["lstrip"] or each["rstrip"]]
    if stripping:
        raise BadInput(f"its token {stripping[0]} takes the spaces beside it, which llama.cpp does not do")
    tokens = [tokenizer.id_to_token(number) for number in range(rows)]
    kinds = [_kind(token, added.get(number), model) for number, token in enumerate(tokens)]
    writer.add_token_list(
        [f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)]
    )
    writer.add_token_types(kinds)
    opening = ""
    if model.get("byte_fallback"):
        _add_pieces(writer, definition, tokens)
        adds_spaces, opening = _spacing_for(tokenizer, definition, chats)
        writer.add_add_space_prefix(adds_spaces)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_of(definition))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_NO_MERGE])
    _add_special_tokens(writer, tokenizer, config, stop_ids, chats)
    if chats:
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        writer.add_chat_template(f"{{{{ '{opening}' }}}}{template}" if opening else template)


def _kind(token: str | None, added: dict[str, Any] | None, model: dict[str, Any]) -> TokenType:
    if token is None:
        return TokenType.UNUSED
    if added:
        return TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    is_byte = model.get("byte_fallback") and len(token) == 6 and token.startswith("<0x")
    return TokenType.BYTE if is_byte else TokenType.NORMAL


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [
            step for inner in part.get("pretokenizers", part.get("normalizers", [])) for step in _steps(inner)
        ]
    return [part] if part else []


def _split_of(definition: dict[str, Any]) -> str:
    def named(step: dict[str, Any]) -> str:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if step["use_regex"] else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {
                "type": "Split",
                "pattern": {"Regex": str(pattern)},
                "behavior": "Isolated",
                "invert": False,
            }:
                return pattern
        return json.dumps(step)

    changing = [each["type"] for each in _steps(definition["normalizer"]) if each["type"] != "NFC"]
    if changing:
        raise BadInput(f"its tokenizer changes a text by {changing[0]}, which llama.cpp does not do")
    steps = tuple(map(named, _steps(definition["pre_tokenizer"])))
    key = (steps, bool(definition["model"].get("ignore_merges")))
    if key not in _SPLITS:
        raise BadInput(f"its tokenizer splits a text in a way that is not written: {', '.join(steps)[:300]}")
    return _SPLITS[key]


def _add_pieces(writer: GGUFWriter, definition: dict[str, Any], tokens: list[str | None]) -> None:
    """As SentencePiece, which merges into the piece with the highest score."""
    has_spaces = False
    for step in _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"]):
        is_metaspace = step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step["split"]
        if is_metaspace or step == _SPELL_SPACES:
            has_spaces = True
        elif step != _PREPEND_SPACE:
            raise BadInput(f"its tokenizer has a step {step['type']}, which llama.cpp does not take")
    if not has_spaces:
        raise BadInput("its tokenizer does not spell spaces as SentencePiece does")
    merges = definition["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token or "", len(merges))) for token in tokens])


def _spacing_for(tokenizer: Tokenizer, definition: dict[str, Any], chats: Sequence[str]) -> tuple[bool, str]:
    """Returns whether llama.cpp is to add spaces, and what the chat template must begin with.

    llama.cpp puts a space at the start and after every added token, or else nowhere. Many tokenizers put one
    at the start alone, and a chat's template can then write it.
    """
    words = [each["content"] for each in definition["added_tokens"] if not each["special"]]
    samples = [*(chats or ["A text."]), *(f"{chats[0] if chats else 'A'} {word}s" for word in words)]
    wanted = [tokenizer.encode(text, add_special_tokens=False).ids for text in samples]
    for adds_spaces, opening in [(True, ""), (False, ""), *([(False, " ")] if chats else [])]:
        llama_cpp = _as_llama_cpp(definition, adds_spaces)
        if [llama_cpp.encode(opening + text, add_special_tokens=False).ids for text in samples] == wanted:
            return adds_spaces, opening
    raise BadInput(
        "llama.cpp would give its texts other ids: it puts a space after every added token or after none, "
        "and this tokenizer does neither"
    )


def _as_llama_cpp(definition: dict[str, Any], adds_spaces: bool) -> Tokenizer:
    steps = [_PREPEND_SPACE, _SPELL_SPACES] if adds_spaces else [_SPELL_SPACES]
    changes = {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": None,
        "added_tokens": [each | {"normalized": False} for each in definition["added_tokens"]],
    }
    return Tokenizer.from_str(json.dumps(definition | changes))


def _add_special_tokens(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    config: dict[str, Any],
    stop_ids: list[int],
    chats: Sequence[str],
) -> None:
    def id_of(name: str) -> int | None:
        token = config.get(f"{name}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return tokenizer.token_to_id(text) if text else None

    encoding = tokenizer.encode("a")
    is_added = [each is None for each in encoding.sequence_ids]
    if sum(is_added[1:-1]):
        raise BadInput("its tokenizer puts several tokens around a text")
    stops = list(dict.fromkeys(each for each in (id_of("eos"), *stop_ids) if each is not None))
    setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    if len(stops) > len(setters):
        raise BadInput(f"it has {len(stops)} end tokens, and GGUF has room for {len(setters)}")
    for add, number in zip(setters, stops, strict=False):
        add(number)
    first = encoding.ids[0] if is_added[0] else id_of("bos")
    writer.add_bos_token_id(stops[0] if first is None else first)
    # A chat is trained on as its template writes it, so one that writes no BOS token must get none.
    chats_have_it = all(tokenizer.encode(chat, add_special_tokens=False).ids[:1] == [first] for chat in chats)
    writer.add_add_bos_token(is_added[0] and chats_have_it)
    writer.add_add_eos_token(False)  # a prompt is never ended
    for add, found in ((writer.add_unk_token_id, id_of("unk")), (writer.add_pad_token_id, id_of("pad"))):
        if found is not None:
            add(found)
