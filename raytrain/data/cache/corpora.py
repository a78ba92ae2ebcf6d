"""From a source of a spec to a corpus: its files as they are now, and what kind of records they hold."""

from dataclasses import replace

from raytrain.data.cache.memos import Memos
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.files import FoundFile
from raytrain.data.sources.held_out_files import HeldOutFiles
from raytrain.data.sources.listing import ListedFile, companions_of, find, list_files
from raytrain.data.sources.readers import all_pieces, first_example, tokenized
from raytrain.data.sources.recipes import Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.spec import Source, Spec


class Corpora:
    def __init__(self, memos: Memos, is_preview: bool) -> None:
        self._memos = memos
        self._is_preview = is_preview

    def pin(
        self,
        spec: Spec,
        source: Source,
        notes: list[str],
        access: AccessPolicy | None,
        held_out: HeldOutFiles | None,
    ) -> Corpus:
        """A stream's first record costs a download, so it is looked at only where examples are likely."""
        corpus = self._content(source, notes, access, held_out)
        if spec.dpo:
            corpus = corpus.as_preferences(skips_ties=spec.dpo.skip_ties)
            self._kind_of(corpus, required=True)  # This refuses a file that has no records.
            return corpus
        if source.prompt:
            return replace(corpus, examples=True)
        if source.examples is None and (spec.model.base or spec.distill or not source.hub):
            return replace(corpus, examples=self._kind_of(corpus, required=False) != "text")
        return replace(corpus, examples=bool(source.examples and self._kind_of(corpus, required=True)))

    def has_chats(self, corpus: Corpus) -> bool:
        return corpus.examples and self._kind_of(corpus, required=True) == "chats"

    def _kind_of(self, corpus: Corpus, *, required: bool) -> str:
        def look() -> str:
            example = first_example(corpus, required=required)
            return "text" if example is None else "pairs" if example.is_pair else "chats"

        return self._memos.once(f"kind:{replace(corpus, examples=required).key}", look)

    def _content(
        self, source: Source, notes: list[str], access: AccessPolicy | None, held_out: HeldOutFiles | None
    ) -> Corpus:
        if source.hub:
            from raytrain.data.sources.readers import hub

            if held_out:
                held_out.check_stream(source)
            pinned = hub.pin(source)
            source.revision = pinned.revision
            return Corpus.of(source, hub=pinned)
        listing = list_files(source, access)
        if listing.note:
            notes.append(f"{source.location}: {listing.note}")
        files = listing.files
        if held_out:
            files, left_out = held_out.without_them(source, listing)
            notes += [f"{source.location}: {note}" for note in left_out]
        return Corpus.of(source, tuple(self._file(file, source) for file in files))

    def _file(self, file: ListedFile, source: Source) -> PinnedFile:
        dtype = tokenized.dtype_of(file, source.token_bytes)
        indexes = [find(path) for path in companions_of(file) if path.endswith((".idx", ".ds.index"))]
        index_digest = self._digest(indexes[0]) if dtype and indexes and indexes[0] else None
        return PinnedFile(
            file.path, file.size, file.stamp, file.format, self._digest(file), dtype, index_digest
        )

    def _digest(self, file: ListedFile | FoundFile) -> str:
        if self._is_preview and not file.path.startswith("s3://"):
            return f"{file.path}:{file.stamp}"
        return self._memos.digest(file.path, file.stamp)

    def size_of(self, corpus: Corpus) -> int:
        """Bytes of text, not of files, so that a source weighs the same in any format."""
        if corpus.tokenized or self._is_preview:
            return sum(file.size for file in corpus.files)

        def measure() -> str:
            return str(sum(len(str(piece.content).encode()) for piece in all_pieces(corpus)))

        size = int(self._memos.once(f"size:{corpus.key}", measure))
        if not size:
            raise DataError(f"{corpus.location}: the source is empty")
        return size
