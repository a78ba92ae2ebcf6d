"""A comparison as a table for a paper. A user's text stays text in each format."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from raytrain.types.comparisons import CODE_KEYS, Comparison, Mean, Row, name_of
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, spreadsheet_text
from raytrain_cli.views.comparisons import tokens_of

Format = Literal["csv", "markdown", "latex"]
_LATEX = {each: f"\\{each}" for each in "#$%&_{}"} | {
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "-": "-{}",
    "`": "\\`{}",
}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {'"': r"\texttt{\char34}"}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030c\u0327", "`'^~=\"vc", strict=True))


def table_of(comparison: Comparison, form: Format, labels: Sequence[str]) -> str:
    """The first rows take the labels. Without any, the settings that differ name each row."""
    rows = comparison.rows
    keys = [] if labels and form != "csv" else comparison.keys
    if form != "csv":
        keys = [key for key in keys if key not in CODE_KEYS]
    absent = "" if form == "csv" else "-"
    head = list(keys)
    texts = [[fmt.setting(row.settings[key], absent) for key in keys] for row in rows]
    if form == "csv" or not keys or comparison.is_by_name:
        names = [*labels, *(row.label for row in rows[len(labels) :])]
        head.insert(0, "run")
        texts = [[name, *cells] for name, cells in zip(names, texts, strict=True)]
    if form == "csv":
        return _as_csv(comparison, head, texts)

    titles, *body = _escaped_cells(comparison, form, head, texts)
    number_columns = len(titles) - len(head)
    if form == "markdown":
        alignment = ["---"] * len(head) + ["---:"] * number_columns
        return "\n".join(f"| {' | '.join(line)} |" for line in (titles, alignment, *body))
    first, *rest = (" & ".join(line) + r" \\" for line in (titles, *body))
    begin = rf"\begin{{tabular}}{{{'l' * len(head)}{'r' * number_columns}}}"
    return "\n".join([begin, r"\hline", first, r"\hline", *rest, r"\hline", r"\end{tabular}"])


def _as_csv(comparison: Comparison, head: list[str], texts: list[list[str]]) -> str:
    """Further metrics come last, so that no other column moves with their number."""
    further = comparison.measures[1:]
    titles = [*head, "metric", "mean", "std", "seeds", "parameters", "tokens", "state", "ids", "min_tokens"]
    titles += [f"{measure} {part}" for measure in further for part in ("mean", "std")]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(spreadsheet_text, titles))
    for cells, row in zip(texts, comparison.rows, strict=True):
        line: list[object] = [_for_a_sheet(text) for text in (*cells, comparison.measure)]
        line += [row.score, row.deviation, row.seeds, row.parameters, row.tokens]
        line += [row.state, " ".join(row.runs), row.min_tokens]
        for measure in further:
            line += [row.scores[measure].score, row.scores[measure].deviation]
        writer.writerow(line)
    return file.getvalue().removesuffix("\n")


def _escaped_cells(
    comparison: Comparison, form: Format, head: list[str], texts: list[list[str]]
) -> list[list[str]]:
    escape = _for_latex if form == "latex" else _for_markdown
    sign = r" $\pm$ " if form == "latex" else " ± "

    def spelt(mean: Mean | Row) -> str:
        return fmt.loss(mean.score) + ("" if mean.deviation is None else f"{sign}{mean.deviation:.4f}")

    further = comparison.measures[1:]
    titles = [*head, *map(name_of, [comparison.measure, *further]), "seeds", "parameters", "tokens"]
    table = [[escape(title) for title in titles]]
    for cells, row in zip(texts, comparison.rows, strict=True):
        line = [escape(text) for text in cells]
        line.append(spelt(row) if row.state == "succeeded" else f"{spelt(row)} ({row.state})")
        line += [spelt(row.scores[measure]) for measure in further]
        line += [str(row.seeds), fmt.count(row.parameters), tokens_of(row)]
        table.append(line)
    return table


def _for_a_sheet(text: str) -> str:
    return text if re.fullmatch(r"-[\d.]+(e[-+]\d+)?", text) else spreadsheet_text(text)


def _for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|#!~$<>&])", r"\\\1", one_line(text))


def _for_latex(text: str) -> str:
    """It needs no package, so a character that plain LaTeX lacks stands as its code."""

    def spelt(character: str) -> str:
        letter, *marks = list(unicodedata.normalize("NFD", character))
        if character.isascii():
            return _LATEX.get(character, character)
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
        return f"{{[U+{ord(character):04X}]}}"

    return "".join(map(spelt, unicodedata.normalize("NFC", one_line(text))))
