"""Every kind of tokenizer, brought to one form: the files that `AutoTokenizer` loads."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from raytrain.data.sources.recipes import digest_of
from raytrain.errors import Damage, DataError, NewerFormat
from raytrain.utils.files import is_disk_full, sync, write_atomically
from raytrain.utils.formatting import first_words
from raytrain.utils.hub import limit_waiting
from raytrain.utils.scratch import scratch_folder
from raytrain.utils.splits import SPLIT_PATTERN

_VOCABULARIES = ("tokenizer.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.tiktoken")
_COPIED = (*_VOCABULARIES, "added_tokens.json", "chat_template.jinja")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_TEXTS = ("tokenizer_class", "model_type", "chat_template", "padding_side", "truncation_side", "errors")


def stage_tokenizer(name: str, revision: str, target: Path) -> None:
    source = Path(name)
    if not source.is_absolute():
        from huggingface_hub import snapshot_download

        limit_waiting()
        patterns = [*_COPIED, *_SETTINGS]
        source = Path(
            snapshot_download(name, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*")
        )
    for path in source.iterdir():
        if path.name in _SETTINGS:
            settings = json.loads(path.read_bytes())
            (target / path.name).write_text(
                json.dumps({k: v for k, v in settings.items() if _is_harmless(k, v)})
            )
        elif any(fnmatch(path.name, pattern) for pattern in _COPIED):
            (target / path.name).symlink_to(path)


def _is_harmless(key: str, value: Any) -> bool:
    is_about_tokens = key.endswith(("_token", "_tokens", "_tokens_decoder"))
    return is_about_tokens or key in _TEXTS or (isinstance(value, bool | int | float) and "file" not in key)


END_OF_TEXT = "<|endoftext|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
PAD = "<|pad|>"
RESERVED_TOKENS = (END_OF_TEXT, TURN_START, TURN_END, PAD)  # the first ids of a trained tokenizer
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "[SEP]")
_FACTS = "raytrain.json"
_TEMPLATE = "chat_template.jinja"
_FORMAT_VERSION = 1
STORED_PREFIX = "stored:"  # with an id, in the spec of a run that goes on from another


@dataclass(frozen=True)
class StoredTokenizer:
    files: dict[str, str]
    size: int
    eos_id: int

    @property
    def definition(self) -> str:
        return self.files["tokenizer.json"]

    @property
    def vocabulary(self) -> dict[str, int]:
        return Tokenizer.from_str(self.definition).get_vocab()

    @property
    def chat_template(self) -> str | None:
        return self.files.get(_TEMPLATE)

    def with_chat_template(self, template: str) -> "StoredTokenizer":
        return replace(self, files=self.files | {_TEMPLATE: template})

    def with_special_tokens(self, tokens: Sequence[str]) -> "StoredTokenizer":
        backend = Tokenizer.from_str(self.definition)
        missing = [token for token in tokens if backend.token_to_id(token) is None]
        if not missing:
            return self
        backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in missing])
        return _stored(backend, str(backend.id_to_token(self.eos_id)), self.files)

    @cached_property
    def id(self) -> str:
        return digest_of(sorted(self.files.items()), self.eos_id)

    def __hash__(self) -> int:
        return hash(self.definition)


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """What it puts before any text, such as a BOS token."""
    encoding = tokenizer.encode("a 1 .")
    added = takewhile(lambda pair: pair[1] is None, zip(encoding.ids, encoding.sequence_ids, strict=True))
    return [token for token, _ in added]


def spell_out_added_tokens(tokenizer: Tokenizer) -> bool:
    """Makes each added token decode as its own text. Returns whether that took a change.

    A byte-level decoder takes the letters of an added token for bytes, so it would garble "Zürich".
    """
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    repairs = []
    for number, token in tokenizer.get_added_tokens_decoder().items():
        text = token.content
        if text.isascii() or tokenizer.model.token_to_id(text) is not None:
            continue
        is_garbled = tokenizer.decode([number], skip_special_tokens=False) != text
        ((spelling, _),) = as_bytes.pre_tokenize_str(text)
        if is_garbled and tokenizer.decoder and tokenizer.decoder.decode([spelling]) == text:
            pattern = "".join(f"\\x{{{ord(character):x}}}" for character in text)
            repairs.append(decoders.Replace(Regex(rf"\A{pattern}\z"), spelling))
    if repairs:
        tokenizer.decoder = decoders.Sequence([*repairs, tokenizer.decoder])
    return bool(repairs)


class TokenizerStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def __contains__(self, tokenizer_id: str) -> bool:
        """A damaged one does not count."""
        try:
            self.get(tokenizer_id)
        except Damage:
            return False
        return True

    def add(self, tokenizer: StoredTokenizer) -> None:
        facts = json.dumps({"version": _FORMAT_VERSION, "size": tokenizer.size, "eos_id": tokenizer.eos_id})
        files = {**tokenizer.files, _FACTS: facts}
        if (self._root / tokenizer.id).is_dir():
            if tokenizer.id not in self:  # The same tokenizer, made again, repairs a damaged copy.
                for name, text in files.items():
                    write_atomically(self._root / tokenizer.id / name, text.encode())
            return
        try:
            with scratch_folder(self._root) as staging:
                for name, text in files.items():
                    write_atomically(staging / name, text.encode())
                staging.rename(self._root / tokenizer.id)
            sync(self._root)
        except OSError:
            if tokenizer.id not in self:
                raise

    def files(self, tokenizer_id: str) -> list[Path]:
        self.facts(tokenizer_id)  # refuses a newer format
        return sorted(path for path in (self._root / tokenizer_id).glob("[!.]*") if path.name != _FACTS)

    def facts(self, tokenizer_id: str) -> tuple[int, int]:
        """Its size and its end token."""
        facts = json.loads((self._root / tokenizer_id / _FACTS).read_bytes())
        if facts["version"] > _FORMAT_VERSION:
            raise NewerFormat(self._root / tokenizer_id, facts["version"], _FORMAT_VERSION)
        return facts["size"], facts["eos_id"]

    def has_template(self, tokenizer_id: str) -> bool:
        return (self._root / tokenizer_id / _TEMPLATE).exists()

    def get(self, tokenizer_id: str) -> StoredTokenizer:
        """Its id is the hash of its files, so that is its checksum."""
        try:
            files = {path.name: path.read_bytes().decode() for path in self.files(tokenizer_id)}
            tokenizer = StoredTokenizer(files, *self.facts(tokenizer_id))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise Damage(f"the tokenizer {tokenizer_id} is missing or unreadable") from None
        if tokenizer.id != tokenizer_id:
            raise Damage(f"the tokenizer {tokenizer_id} does not match its checksum")
        return tokenizer


@cache
def bytes_tokenizer() -> StoredTokenizer:
    """Id n is byte n. Byte-level models spell bytes as printable characters, in GPT-2's table."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    as_themselves = {ord(character) for character in alphabet if ord(character) < 256}
    stand_ins = iter(alphabet[len(as_themselves) :])
    vocabulary = {chr(byte) if byte in as_themselves else next(stand_ins): byte for byte in range(256)}
    return _from_backend(_byte_level(models.BPE(vocabulary, [])))


def train_bpe(texts: Sequence[str], size: int) -> StoredTokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    tokenizer = _byte_level(models.BPE())
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    has_room = size >= 256 + len(RESERVED_TOKENS)
    reserved = list(RESERVED_TOKENS) if has_room else [END_OF_TEXT]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=reserved,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    any_reserved = re.compile("|".join(map(re.escape, reserved)))
    tokenizer.train_from_iterator((part for text in texts for part in any_reserved.split(text)), trainer)
    return _from_backend(tokenizer)


def has_reserved_tokens(tokenizer: Tokenizer) -> bool:
    """Whether raytrain trained it, with tokens for the turns of a chat."""
    return tuple(map(tokenizer.id_to_token, range(len(RESERVED_TOKENS)))) == RESERVED_TOKENS


def load_pretrained(name: str) -> StoredTokenizer:
    """From a Hub id (optionally `id@revision`), a folder or a tokenizer.json."""
    path = Path(name)
    if path.name == "tokenizer.json" and path.is_absolute():
        path = path.parent
    try:
        if path.is_absolute() and not any(
            (path / f).exists() for f in ("tokenizer_config.json", "config.json")
        ):
            file = path if path.is_file() else path / "tokenizer.json"
            return _from_backend(Tokenizer.from_str(file.read_text(encoding="utf-8-sig")))
        return _from_transformers(*((str(path), "") if path.is_absolute() else name.partition("@")[::2]))
    except Exception as error:  # the tokenizers library raises plain Exception
        if is_disk_full(error):
            raise
        cause = first_words(error, 400)
        raise DataError(f'cannot load the tokenizer "{name}": {cause}') from None


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_backend(tokenizer: Tokenizer) -> StoredTokenizer:
    end = next(
        (token for token in _USUAL_END_TOKENS if tokenizer.token_to_id(token) is not None), END_OF_TEXT
    )
    tokenizer.add_special_tokens([AddedToken(end, special=True)])
    tokenizer.no_padding()
    begin = next(map(tokenizer.id_to_token, leading_ids(tokenizer)), end)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "bos_token": begin,
        "pad_token": PAD if has_reserved_tokens(tokenizer) else end,
    }
    return _stored(tokenizer, end, {"tokenizer_config.json": json.dumps(config, indent=2)})


def _from_transformers(name: str, revision: str) -> StoredTokenizer:
    from transformers import AutoTokenizer, PreTrainedConfig

    with scratch_folder() as folder:
        stage_tokenizer(name, revision, Path(folder))
        # Given the model's config, transformers may put its family's split in place of the file's own.
        config = PreTrainedConfig() if _is_of_no_family(Path(folder)) else None
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("it has no vocabulary")
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or END_OF_TEXT})
    with scratch_folder() as folder:
        tokenizer.save_pretrained(folder)
        wanted = (path for path in Path(folder).iterdir() if path.suffix in (".json", ".jinja"))
        files = {path.name: path.read_text(encoding="utf-8") for path in wanted}
    return _stored(tokenizer.backend_tokenizer, tokenizer.eos_token, files)


def _is_of_no_family(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    named = json.loads(path.read_bytes()).get("tokenizer_class") if path.exists() else None
    return named in ("PreTrainedTokenizerFast", "TokenizersBackend")


def _stored(tokenizer: Tokenizer, end: str, files: dict[str, str]) -> StoredTokenizer:
    # Settings saved for inference would cut or pad documents, or make tokens random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    if spell_out_added_tokens(tokenizer):
        # A family's own class would put its usual decoder back.
        config = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = files | {"tokenizer_config.json": json.dumps(config, indent=2)}
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    return StoredTokenizer(
        {**files, "tokenizer.json": tokenizer.to_str()}, max(vocabulary.values()) + 1, vocabulary[end]
    )
