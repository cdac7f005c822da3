"""Formats tables as plain text, Markdown, LaTeX and CSV, escaping the text of every cell."""

import csv
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

type Rows = Sequence[Sequence[str]]  # the first row holds the headings

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
_MARKDOWN_SPECIAL = re.compile(r"([\\|*_<`\[])")
_SPREADSHEET_FORMULA = re.compile(r"[=+\-@\t\r](?![\d.]*$)")


class Bold(str):
    """The text of an emphasised cell."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """Rows of text, and a caption that defines their values."""

    rows: Rows
    caption: str


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun, whose plural must be regular.

    >>> format_count(1, "seed"), format_count(2000, "task")
    ('1 seed', '2,000 tasks')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_text(rows: Rows, caption: str = "") -> str:
    """Formats aligned columns for a terminal. An asterisk precedes each `Bold` cell."""
    texts = [[f"* {cell}" if isinstance(cell, Bold) else cell for cell in row] for row in rows]
    label_width, *widths = (max(map(len, column)) for column in zip(*texts, strict=True))
    lines = []
    for label, *cells in texts:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("   ".join([label.ljust(label_width), *padded]))
    lines.insert(1, "-" * len(lines[0]))
    table = "".join(f"{line.rstrip()}\n" for line in lines)
    return f"{table}\n{caption}\n" if caption else table


def escape_markdown(text: str) -> str:
    """Escapes the characters that have a meaning in inline Markdown."""
    escaped = _MARKDOWN_SPECIAL.sub(r"\\\1", text)
    return f"**{escaped}**" if isinstance(text, Bold) else escaped


def format_markdown(rows: Rows, caption: str = "") -> str:
    """Formats a pipe table, followed by `caption` as a paragraph.

    >>> print(format_markdown([["a"], [Bold("1|2")]]), end="")
    | a |
    | --- |
    | **1\\|2** |
    """
    heading, *body = rows
    lines = [heading, ["---"] * len(heading), *body]
    table = "".join(f"| {' | '.join(map(escape_markdown, line))} |\n" for line in lines)
    return f"{table}\n{escape_markdown(caption)}\n" if caption else table


def _escape_latex(text: str) -> str:
    escaped = text.translate(_LATEX_ESCAPES)
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped


def format_latex(rows: Rows, caption: str) -> str:
    """Formats a `table` environment that needs no package."""
    heading, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    alignment = "l" + "r" * (len(rows[0]) - 1)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        heading,
        r"\hline",
        *body,
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and _SPREADSHEET_FORMULA.match(value)
    return f"'{value}" if is_formula else value


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Writes CSV, with an apostrophe before text that a spreadsheet would run as a formula."""
    csv.writer(file, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
