"""Which text of a file is trained on, and advice that works when it is followed."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from raytrain.errors import DataError, SpecError
from tests.support.previews import seen, seen_in

TEXTS = ["The otter swims far.", "A heron waits here.", "Two voles dig a den."]
LEARNT = [f"⟦{text}$⟧" for text in TEXTS]
CHAT = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "By the river."}]


def table(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return seen({"path": str(tmp_path / name), **settings})


@pytest.mark.parametrize(
    "record",
    [
        lambda n, text: {"id": f"doc-{n:05}", "document": {"text": text}},
        lambda n, text: {"name": f"doc-{n:05}", "body": text},
        lambda n, text: {"from": f"https://site.example/{'page' * 30}/{n}", "body": text},
        lambda n, text: {
            "Doc ID": f"x{n * 7}y",
            "story": text,
            "tags": ["a"],
            "meta": {"kind": "a tale"},
        },
        lambda n, text: {"text": f"{n:032x}", "article": text + " " * 20},
    ],
)
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_an_id_or_a_url_is_never_taken_beside_text(tmp_path, record, form):
    records = [record(n, text) for n, text in enumerate(TEXTS)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "d.parquet")
    assert (seen_in(tmp_path, records) if form == "jsonl" else seen(tmp_path / "d.parquet")) == (LEARNT, [])


def test_dotted_columns_and_templates(tmp_path):
    records = [{"a": {"B": [text, "no"]}, "a.c": n, "t": None if n else "T"} for n, text in enumerate(TEXTS)]
    assert seen_in(tmp_path, records, column="a.b.0") == (LEARNT, [])
    documents, warnings = seen_in(tmp_path, records, template="{{{a.c}}} {t}: {a.b.0}")
    assert documents[:2] == ["⟦{0} T: The otter swims far.$⟧", "⟦{1} : A heron waits here.$⟧"]
    assert warnings == ['d.jsonl: "t" is null or missing, so it gives no text (2 records)']
    with pytest.raises(DataError, match=r'no column "x"\. The columns are: a.B, a.c, t'):
        seen_in(tmp_path, records, template="{x}")
    with pytest.raises(SpecError, match="names no column"):
        seen_in(tmp_path, records, template="text")


@pytest.mark.parametrize(
    ("records", "named"),
    [
        (
            [{"url": f"site.example/{n}", "body": (n and text) or None} for n, text in enumerate(TEXTS)],
            "url, body",
        ),
        ([{"question": text, "answer": "4"} for text in TEXTS], "question, answer"),
        ([{"question": text, "answer": 4} for text in TEXTS], "question, answer"),
        ([{"title": "A tale", "story": {"body": text}} for text in TEXTS], "title, story.body"),
        ([{"id": "a", "left": CHAT, "right": CHAT}] * 3, "id, left, right"),
        ([{"prompt": text, "chosen": "Yes, it does.", "rejected": "No"} for text in TEXTS], "preferences"),
        ([{"prompt": "Where?", "chosen": CHAT, "rejected": CHAT}] * 3, "preferences"),
        ([{"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": CHAT[1:]}] * 3, "preferences"),
        ([{"chosen": text, "rejected": "No"} for text in TEXTS], "preferences"),
    ],
)
def test_a_doubt_is_refused_and_each_piece_of_advice_works(tmp_path, records, named):
    with pytest.raises(DataError, match=named) as refusal:
        seen_in(tmp_path, records)
    advice = re.findall(r"`(\w+: [^`]+)`", str(refusal.value))
    assert advice
    for keys in advice:
        documents, _ = seen_in(tmp_path, records * 9, "train.seq_len=64", **yaml.safe_load(f"{{{keys}}}"))
        assert len(documents) >= 18 and all("⟦" in each and "site." not in each for each in documents)


def test_ids_beside_no_text_are_refused(tmp_path):
    with pytest.raises(DataError, match='Most of its text is in the list "sentences"'):
        seen_in(tmp_path, [{"id": f"doc-{n}", "sentences": TEXTS} for n in range(3)])


def test_text_that_comes_only_after_the_first_records_is_not_missed(tmp_path):
    records = [{"title": "A tale", "body": None}] * 1100 + [
        {"title": "A tale", "body": text} for text in TEXTS
    ]
    with pytest.raises(DataError, match=r'd\.jsonl:1101: "body" has more text than "title"'):
        seen_in(tmp_path, records)
    assert seen_in(tmp_path, records, column="body")[0] == LEARNT
    assert "looks like ids or URLs" in seen_in(tmp_path, [{"url": "https://site.example"}])[1][0]


def test_what_is_passed_over_is_counted(tmp_path):
    records = [{"body": None}, {"other": 1}, *({"body": text} for text in TEXTS)]
    assert seen_in(tmp_path, records, column="body") == (
        LEARNT,
        ['d.jsonl: "body" is null or missing, so the record is left out (2 records)'],
    )
    (warning,) = seen_in(tmp_path, [{"text": "A title", "content": text} for text in TEXTS])[1]
    assert '"text" is read, and "content" is not' in warning


def test_a_tsv_files_quotes_are_text_unless_a_program_put_them_there(tmp_path):
    lines = ['"Come in, he said', "The heron waited.", 'and shut the door"', '"Yes" is a word']
    plain = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(TEXTS * 400 + lines))
    (tmp_path / "d.tsv").write_text(plain)
    assert seen(tmp_path / "d.tsv", count=2000)[0][-4:] == [f"⟦{line}$⟧" for line in lines]
    quoted = 'id\ttext\n1\t"Say ""no"" now"\n2\t"Two\nlines"\n'
    assert table(tmp_path, "d.tsv", quoted)[0] == ['⟦Say "no" now$⟧', "⟦Two\nlines$⟧"]
    assert table(tmp_path, "d.tsv", 'id\ttext\n1\t"Hello there"\n')[0] == ['⟦"Hello there"$⟧']
    with pytest.raises(DataError, match=r"d\.tsv:2: a quote here would join several rows"):
        table(tmp_path, "d.tsv", "text\n" + "\n".join(lines[:3]))
    assert len(table(tmp_path, "d.tsv", "text\n" + "\n".join(lines[:3]), quoting=False)[0]) == 3


@pytest.mark.parametrize("row", ["{n},{text}\n", "{text}\n", "{text}\t{n}\n"])
def test_a_table_without_a_header_loses_no_row(tmp_path, row):
    content = "".join(row.format(n=n, text=text) for n, text in enumerate(TEXTS))
    with pytest.raises(DataError, match=r"d\.csv:1: the first row looks like data.*`header: false`"):
        table(tmp_path, "d.csv", content)
    assert table(tmp_path, "d.csv", content, header=False) == (LEARNT, [])


def test_commas_do_not_divide_a_tsv_file_without_a_header(tmp_path):
    assert table(tmp_path, "d.tsv", "Yes, it is.\nNo, not yet.\n", header=False)[0] == [
        "⟦Yes, it is.$⟧",
        "⟦No, not yet.$⟧",
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "UTF-16", "latin-1", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("d.txt", "Café au lait"), ("d.csv", "text\r\nCafé au lait"), ("d.jsonl", '{"text": "Café au lait"}')],
)
def test_an_encoding_can_be_named(tmp_path, name, content, encoding):
    assert table(tmp_path, name, content.encode(encoding), encoding=encoding)[0] == ["⟦Café au lait$⟧"]


def test_an_encoding_that_is_none_is_refused(tmp_path):
    for name in ("punycode", "klingon", "hex"):
        with pytest.raises(SpecError, match="no known encoding"):
            table(tmp_path, "d.txt", "text", encoding=name)


def test_a_folders_bad_files_are_named_at_once_and_can_be_excluded(tmp_path):
    files = {"a.txt": b"caf\xe9", "b.txt": TEXTS[0].encode(), "old [1]/c.txt": b"\0", "d.jsonl": b'"x"\n{'}
    for name, content in files.items():
        (path := tmp_path / "notes" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    with pytest.raises(DataError, match=r"(?s)a\.txt:1.*d\.jsonl:2.*c\.txt:1.*`exclude`"):
        seen(tmp_path / "notes")
    for path in ("notes", "notes/**/*"):
        source = {"path": str(tmp_path / path), "exclude": ["a.txt", "*.jsonl", "old [1]/"]}
        assert seen(source) == (LEARNT[:1], [])
    with pytest.raises(DataError, match="leaves no file"):
        seen({"path": str(tmp_path / "notes"), "exclude": "*"})


def test_files_that_are_read_from_different_columns_are_told_of(tmp_path):
    for name in ("title", "body"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({name: TEXTS[0]}))
    assert "different columns: body; title" in seen(tmp_path / "*.jsonl")[1][0]
