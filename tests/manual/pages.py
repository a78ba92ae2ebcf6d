"""The project's Markdown files, and the code in them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path
    for pattern in ("*.md", "docs/*.md", "cluster/*.md", "dashboards/*.md")
    for path in ROOT.glob(pattern)
)


def tokens_of(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks_of(page, *languages):
    return [token for token in tokens_of(page) if token.type == "fence" and token.info in languages]
