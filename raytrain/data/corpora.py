"""From a source to its corpus: which bytes it has now, of what kind, and how many."""

from dataclasses import replace

from raytrain.data.confinement import Confinement
from raytrain.data.listing import SourceFile, list_files
from raytrain.data.memos import Memos
from raytrain.data.readers import all_pieces, first_example, tokenized
from raytrain.data.recipes import Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.spec import Source


class Corpora:
    def __init__(self, memos: Memos) -> None:
        self._memos = memos

    def pin(
        self, source: Source, notes: list[str], confinement: Confinement | None, *, is_tuning: bool
    ) -> Corpus:
        """A stream's first record costs a download, so it is looked at only where examples are likely."""
        corpus = self._content(source, notes, confinement)
        if source.examples is None and (is_tuning or not source.hub):
            return replace(corpus, examples=self._kind_of(corpus, required=False) != "text")
        return replace(corpus, examples=bool(source.examples and self._kind_of(corpus, required=True)))

    def has_chats(self, corpus: Corpus) -> bool:
        return corpus.examples and self._kind_of(corpus, required=True) == "chats"

    def _kind_of(self, corpus: Corpus, *, required: bool) -> str:
        def look() -> str:
            example = first_example(corpus, required=required)
            return "text" if example is None else "pairs" if example.is_pair else "chats"

        return self._memos.once(f"kind:{replace(corpus, examples=required).key}", look)

    def _content(self, source: Source, notes: list[str], confinement: Confinement | None) -> Corpus:
        if source.hub:
            from raytrain.data.readers import hub

            pinned = hub.pin(source)
            source.revision = pinned.revision
            return Corpus(source.location, hub=pinned, column=source.column)
        listing = list_files(source, confinement)
        if listing.note:
            notes.append(f"{source.location}: {listing.note}")
        files = tuple(self._file(file, source) for file in listing.files)
        return Corpus(source.location, files, None, source.column, source.documents, source.separator)

    def _file(self, file: SourceFile, source: Source) -> PinnedFile:
        dtype = tokenized.dtype_of(file, source.token_bytes)
        return PinnedFile(
            file.path, file.size, file.stamp, file.format, self._memos.digest(file.path, file.stamp), dtype
        )

    def size_of(self, corpus: Corpus) -> int:
        """Bytes of text, not of files, so that a source weighs the same in any format."""
        if corpus.tokenized:
            return sum(file.size for file in corpus.files)

        def measure() -> str:
            return str(sum(len(str(piece.content).encode()) for piece in all_pieces(corpus)))

        size = int(self._memos.once(f"size:{corpus.key}", measure))
        if not size:
            raise DataError(f"{corpus.location}: the source is empty")
        return size
