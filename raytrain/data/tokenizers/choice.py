"""From what a spec says of its tokenizer to the id of a stored one."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from raytrain.data.base_models import BaseModels, kept_as
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.cache.memos import Memos
from raytrain.data.cache.tasks import Tasks
from raytrain.data.sources.listing import TOKENIZER_SUFFIXES
from raytrain.data.sources.notes import quoted
from raytrain.data.sources.recipes import PREPARATION, Corpus, digest_of
from raytrain.data.tokenizers.answers import turn_end_ids
from raytrain.data.tokenizers.chat import DEFAULT_TEMPLATE, default_template
from raytrain.data.tokenizers.sampling import tokenizer_sample, without_cleaning
from raytrain.data.tokenizers.store import (
    STORED_PREFIX,
    StoredTokenizer,
    TokenizerStore,
    bytes_tokenizer,
    load_pretrained,
    train_bpe,
)
from raytrain.errors import DataError, SpecError
from raytrain.spec import Spec
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.sources import TrainTokenizer


def require_teachers_ids(student: Mapping[str, int], teacher: Mapping[str, int]) -> None:
    """Each id must stand for the same token in both models, or their predictions cannot be compared."""
    for token, number in sorted((*student.items(), *teacher.items()), key=lambda pair: pair[1]):
        if student.get(token) != teacher.get(token):
            whose = "student's" if student.get(token) == number else "teacher's"
            raise SpecError.at(
                TEACHER_KEY,
                f"its tokenizer is not the student's: only the {whose} has {quoted(token)} as the id "
                f"{number:,}. A new student takes the teacher's if data.tokenizer is left out",
            )


class TokenizerChooser:
    def __init__(self, tokenizers: TokenizerStore, bases: BaseModels, tasks: Tasks, memos: Memos) -> None:
        self._tokenizers = tokenizers
        self._bases = bases
        self._tasks = tasks
        self._memos = memos

    def choose(
        self,
        spec: Spec,
        base: str | None,
        training: list[CacheEntrySpec],
        validation: list[Corpus],
        doing: Callable[[str], None],
    ) -> str | None:
        choice = spec.data.tokenizer
        corpora = [*(entry.corpus for entry in training), *validation]
        if choice is None and base and (inherited := self._bases.tokenizer_of(base)):
            return inherited
        if isinstance(choice, str) and choice.startswith(STORED_PREFIX):
            stored = choice.removeprefix(STORED_PREFIX)
            if stored.isalnum() and stored in self._tokenizers:
                return stored
            raise DataError(f"data.tokenizer: this service has no {choice}")
        if choice in ("none", None):
            for corpus in corpora:
                if not corpus.tokenized:
                    raise DataError(f"{corpus.location} is text, so data.tokenizer cannot be none")
            return None
        if isinstance(choice, TrainTokenizer):
            for corpus in corpora:
                if corpus.tokenized:
                    raise DataError(
                        f"{corpus.location} is tokenized already: set data.tokenizer to the tokenizer that "
                        "made it, or to none with a model.vocab"
                    )
            doing("training its tokenizer")
            entries = [without_cleaning(entry) for entry in training]
            name = digest_of([entry.key for entry in entries], choice.train, PREPARATION)
            return self._stored(name, lambda: self._run(train_bpe, tokenizer_sample(entries), choice.train))
        if choice == "bytes":
            return self._stored(f"bytes:{PREPARATION}", bytes_tokenizer)
        doing("loading its tokenizer")
        return self._loaded(str(choice))

    def _loaded(self, name: str) -> str:
        return self._stored(self._identity(name), lambda: self._run(load_pretrained, name))

    def own_of(self, base: str, name: str) -> str | None:
        """The tokenizer of a model that is fine-tuned, if it brings one."""
        with suppress(DataError):
            return self._bases.tokenizer_of(base) or (None if kept_as(name) else self._loaded(name))
        return None

    def require_same_ids(self, tokenizer_id: str, own_id: str) -> None:
        """The weights mean the ids of the model's own tokenizer. Tokens may only be added to it."""
        own, chosen = (
            Tokenizer.from_str(self._tokenizers.get(each).definition) for each in (own_id, tokenizer_id)
        )
        reserved = own.get_added_tokens_decoder()
        ids = chosen.get_vocab()
        for token, number in sorted(own.get_vocab().items(), key=lambda pair: pair[1]):
            # A special token may get another name, as the reserved ones are meant to.
            if ids.get(token, number if number in reserved else None) != number:
                raise DataError(
                    f"data.tokenizer is not the tokenizer of model.from, where {quoted(token)} has the id "
                    f"{number:,}. Leave it out to take the model's, or give a copy of that with tokens added"
                )

    def vocabulary(self, tokenizer_id: str) -> dict[str, int]:
        return self._tokenizers.get(tokenizer_id).vocabulary

    def stop_ids(self, tokenizer_id: str) -> tuple[int, ...]:
        """Those that end a turn in its chat template."""
        if not self._tokenizers.has_template(tokenizer_id):
            return ()

        def find() -> str:
            return json.dumps(self._tasks.submit(turn_end_ids, self._tokenizers.get(tokenizer_id)).result())

        return tuple(json.loads(self._memos.once(f"stops:{tokenizer_id}", find)))

    def with_special_tokens(self, tokenizer_id: str, tokens: list[str]) -> str:
        tokenizer = self._tokenizers.get(tokenizer_id).with_special_tokens(tokens)
        self._tokenizers.add(tokenizer)
        return tokenizer.id

    def with_template(self, tokenizer_id: str, template: str | None, chats: list[Corpus]) -> str:
        """The template is stored with the tokenizer, so that an export is prompted as it was trained."""
        if not (template or chats):
            return tokenizer_id
        plain = self._tokenizers.get(tokenizer_id)
        template = template or plain.chat_template
        if not template:
            is_old = any(corpus.preparation == 1 for corpus in chats)
            template = DEFAULT_TEMPLATE if is_old else default_template(plain)
        tokenizer = plain.with_chat_template(template)
        self._tokenizers.add(tokenizer)
        return tokenizer.id

    def _run(self, make: Callable[..., StoredTokenizer], *arguments: object) -> StoredTokenizer:
        tokenizer: StoredTokenizer = self._tasks.submit(make, *arguments).result()
        return tokenizer

    def _stored(self, name: str, make: Callable[[], StoredTokenizer]) -> str:
        def store() -> str:
            tokenizer = make()
            self._tokenizers.add(tokenizer)
            return tokenizer.id

        return self._memos.once(
            f"tokenizer:{name}", store, still_holds=lambda known: known in self._tokenizers
        )

    def _identity(self, name: str) -> str:
        path = Path(name)
        if not path.is_absolute():
            return f"hub:{name}"
        if not path.exists():
            raise DataError(f"data.tokenizer: {name}: no such file or folder")
        folder = path.parent if path.name == "tokenizer.json" else path
        paths = (
            sorted(p for p in folder.iterdir() if p.suffix in TOKENIZER_SUFFIXES)
            if folder.is_dir()
            else [path]
        )
        return digest_of(self._memos.digests(paths))
