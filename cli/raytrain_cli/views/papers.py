"""A comparison as a table for a paper. A user's text stays text in each format."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from raytrain.types.comparisons import Comparison, name_of
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, spreadsheet_text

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
    rows, keys = comparison.rows, [] if labels and form != "csv" else comparison.keys
    names = [*labels, *(row.label for row in rows[len(labels) :])]
    has_names = form == "csv" or not keys
    head = ["run"] * has_names + keys
    absent = "" if form == "csv" else "-"
    texts = [
        [name] * has_names + [fmt.setting(row.settings[k], absent) for k in keys]
        for name, row in zip(names, rows, strict=False)
    ]
    if form == "csv":
        writer = csv.writer(file := io.StringIO(), lineterminator="\n")
        writer.writerow(
            [
                *map(spreadsheet_text, head),
                "metric",
                "mean",
                "std",
                "seeds",
                "parameters",
                "tokens",
                "state",
                "ids",
            ]
        )
        for cells, row in zip(texts, rows, strict=True):
            numbers = row.score, row.deviation, row.seeds, row.parameters, row.tokens
            writer.writerow(
                [*map(_for_a_sheet, [*cells, comparison.measure]), *numbers, row.state, " ".join(row.runs)]
            )
        return file.getvalue().removesuffix("\n")
    escape, sign = (_for_latex, r" $\pm$ ") if form == "latex" else (_for_markdown, " ± ")
    table = [[escape(each) for each in (*head, name_of(comparison.measure), "seeds", "parameters", "tokens")]]
    for cells, row in zip(texts, rows, strict=True):
        score = fmt.loss(row.score) + ("" if row.deviation is None else f"{sign}{row.deviation:.4f}")
        score += "" if row.state == "succeeded" else f" ({row.state})"
        table.append(
            [*map(escape, cells), score, str(row.seeds), fmt.count(row.parameters), fmt.count(row.tokens)]
        )
    if form == "markdown":
        table.insert(1, ["---"] * len(head) + ["---:"] * 4)
        return "\n".join(f"| {' | '.join(line)} |" for line in table)
    first, *rest = (" & ".join(line) + r" \\" for line in table)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{'l' * len(head)}rrrr}}",
            r"\hline",
            first,
            r"\hline",
            *rest,
            r"\hline",
            r"\end{tabular}",
        ]
    )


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
