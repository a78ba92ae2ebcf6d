"""What a model would see of some records, in short."""

from raytrain.data.preview import preview
from raytrain.evaluation.reading import item_texts
from tests.support.samples import tiny_spec, write_records


def seen(source, *changes, count=1000):
    """The first source's documents, with the loss in brackets and `$` for the end token, and the warnings."""
    usual = ["train.seq_len=8", "train.steps=1", "train.batch_size=1", "data.validation=0"]
    found = preview(tiny_spec(source, overrides=[*usual, *changes]), item_texts, count)
    return [each.marked.replace("<|endoftext|>", "$") for each in found.sources[0].documents], found.warnings


def seen_in(folder, records, *changes, **settings):
    return seen({"path": str(write_records(folder / "d.jsonl", records)), **settings}, *changes)
