"""The client in a notebook: tables that it shows, and tables that it trains on."""

from xml.etree import ElementTree

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from raytrain import Client, SpecError
from tests.support.homes import finish
from tests.support.relay import served
from tests.support.samples import tiny_values

HOSTILE = "<script>alert(1)</script> $x$ & y"
TEXTS = [f"document number {number} " * 5 for number in range(40)]


@pytest.fixture
def client(home, store):
    with served(home) as port:
        yield Client(f"http://127.0.0.1:{port}", home.token)


def cells(shown):
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    return [[cell.text for cell in row] for row in page.iter("tr")]


def test_runs_sweeps_and_comparisons_show_as_tables_of_text(client, home, store, values):
    run = finish(home, store, client.submit(values | {"name": HOSTILE}).id)
    assert dict(cells(client.show(run)))["name"] == HOSTILE
    assert cells(client.runs())[1][:3] == [run, HOSTILE, "succeeded"]
    assert [row[-1] for row in cells(client.search(columns=["train.seed"]))] == ["train.seed", "0"]
    assert cells(client.compare(run, metric="loss"))[1][:4] == [HOSTILE, "succeeded", "1", "0.0500"]
    assert len(cells(client.sweep(values, {"optimizer.lr": [0.1, 0.2]}))) == 3


def test_a_dataset_and_a_dataframe_are_sources(client, home, as_user):
    dataset = datasets.Dataset.from_dict({"text": TEXTS}).select(range(39, 9, -1)).with_format("numpy")
    frame = pandas.DataFrame({"body": TEXTS[:10], "other": "x"}, index=range(5, 15))
    values = tiny_values("")
    values["data"] |= {"sources": [dataset, {"path": frame, "column": "body"}]}
    values["data"]["validation"] = pyarrow.table({"text": ["held out " * 50]})
    member = Client(client.url, as_user("ann").headers["Authorization"].removeprefix("Bearer "))
    for each in (client, member):
        data = each.submit(values).spec["data"]
        first, second = (parquet.read_table(source["path"]).to_pydict() for source in data["sources"])
        assert first == {"text": TEXTS[:9:-1]}
        assert second == {"body": TEXTS[:10], "other": ["x"] * 10}
        assert [source["name"] for source in data["sources"]] == ["sources-0.parquet", "sources-1.parquet"]
    assert len([path for path in home.uploads.iterdir() if path.is_file()]) == 3
    assert values["data"]["sources"][0] is dataset


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda data: datasets.DatasetDict(train=data, test=data), "take one of train, test"),
        (lambda data: data.to_iterable_dataset(), "may have no end"),
        (lambda data: data.with_transform(dict), "apply the function with `map`"),
        (lambda data: data.select([]), "has no rows"),
        (lambda _: pandas.DataFrame({"text": ["a", 1]}), "cannot be stored"),
    ],
)
def test_a_table_that_would_not_be_read_as_it_looks_is_refused(client, make, cause):
    with pytest.raises(SpecError, match=rf"data\.sources\.0: .*{cause}"):
        client.submit({"data": {"sources": [make(datasets.Dataset.from_dict({"text": TEXTS}))]}})
