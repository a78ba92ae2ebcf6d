"""The manual says nothing that the code does not have."""

import ast
import inspect
import re
import shlex
from itertools import pairwise, takewhile

import pytest

from raytrain import Client
from raytrain.experiments.pipelines import load_stages
from raytrain.spec import Spec, load_spec
from raytrain.spec.traits import keys_of
from raytrain.spec.yaml_text import read_documents
from tests.manual.pages import PAGES, ROOT, blocks_of, tokens_of
from tests.manual.references import refreshed
from tests.support.catalogue import commands, options_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
COMMANDS, KEYS = commands(), {".".join(key) for key in keys_of(Spec)}
SECTIONS = "|".join(key.partition(".")[0] for key in KEYS if "." in key)


def code_of(page):
    """The lines of its shell blocks, and its inline code."""
    inline = [token.content for token in tokens_of(page) if token.type == "code_inline"]
    return [*inline, *(line for block in blocks_of(page, "sh", "") for line in block.content.splitlines())]


def anchors_of(page):
    headings = (text.content for start, text in pairwise(tokens_of(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_the_tables_that_are_made_from_the_code_are_current(page):
    assert page.read_text() == refreshed(page.read_text()), "run `make docs`"


def test_the_references_leave_out_no_command_and_no_section():
    assert not [name for name in COMMANDS if f"**`{name}" not in (ROOT / "docs/commands.md").read_text()]
    assert not [
        name for name in SECTIONS.split("|") if f"keys {name} " not in (ROOT / "docs/spec.md").read_text()
    ]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"]({page.relative_to(ROOT)})" not in readme] == ["README.md"]


@each_page
def test_every_link_leads_somewhere(page):
    for token in (token for token in tokens_of(page) if token.type in ("link_open", "image")):
        link = token.attrs.get("href") or token.attrs["src"]
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert "://" in link or (target.exists() and (not anchor or anchor in anchors_of(target))), link


@each_page
def test_every_command_and_option_exists(page):
    for line in code_of(page):
        if match := re.search(r"(?:^|'|exec raytrain )(?:raytrain|rt) ([a-z][^#'&]*)", line):
            words = list(takewhile(lambda word: word not in (">", "|", "--"), shlex.split(match[1])))
            command = COMMANDS.get(words[0]) or COMMANDS[" ".join(words[:2])]
            flags = {flag for option in options_of(command) for flag in option.opts + option.secondary_opts}
            assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags, line


@each_page
def test_every_spec_key_exists(page):
    for line in code_of(page):
        for key in re.findall(rf"(?<![\w./-])(?:{SECTIONS})\.[a-z_]+(?![\w/]|\.org)", line):
            assert key in KEYS or key.endswith((".safetensors", ".json", ".zip", ".log", ".yaml", ".py")), (
                line
            )


@each_page
def test_every_spec_loads(page):
    for block in blocks_of(page, "yaml"):
        documents = [values for values, _ in read_documents(block.content)]
        if len(documents) > 1:
            assert len(load_stages(documents)) == len(documents)
            continue
        (values,) = documents
        values = {"data": {"sources": values}} if isinstance(values, list) else values
        assert load_spec({"train": {"steps": 10}} | values).spec.data.sources


@each_page
def test_every_call_of_the_client_fits_its_method(page):
    for block in blocks_of(page, "python"):
        for call in (node for node in ast.walk(ast.parse(block.content)) if isinstance(node, ast.Call)):
            if method := re.fullmatch(r"client\.(\w+)", ast.unparse(call.func)):
                signature = inspect.signature(getattr(Client, method[1]))
                assert signature.bind(None, *call.args, **{each.arg: each.value for each in call.keywords})


def test_every_module_that_the_architecture_names_exists():
    named = [each for each in code_of(ROOT / "docs/architecture.md") if re.fullmatch(r"\w+/[\w/]+\.py", each)]
    assert (
        named
        and [each for each in named if not any((root / each).exists() for root in (ROOT, ROOT / "raytrain"))]
        == []
    )
