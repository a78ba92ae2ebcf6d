"""Small HTML tables, as a notebook shows them. Users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

MAX_ROWS = 50


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    body = "".join(_row("td", row) for row in rows[:MAX_ROWS])
    rest = paragraph(f"and {len(rows) - MAX_ROWS:,} more") if len(rows) > MAX_ROWS else ""
    return _plain(f"<table><thead>{_row('th', headers)}</thead><tbody>{body}</tbody></table>") + rest


def fields(pairs: Iterable[tuple[str, str | None]]) -> str:
    """A field without a value is left out."""
    rows = (f"<tr>{_cell('th', name)}{_cell('td', value)}</tr>" for name, value in pairs if value)
    return _plain(f"<table>{''.join(rows)}</table>")


def paragraph(text: str) -> str:
    return _plain(f"<p>{escape(text)}</p>")


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(_cell(tag, cell) for cell in cells)}</tr>"


def _cell(tag: str, value: object) -> str:
    return f'<{tag} style="text-align: left">{escape(str(value))}</{tag}>'


def _plain(html: str) -> str:
    """Jupyter would otherwise typeset the text between two dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
