"""Parses delimited text, as programs and spreadsheets export it."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterator

from iwml_jax.datasets.readers.entries import Entry, normalize_unicode, warn_skipped
from iwml_jax.errors import UserError

SAMPLE_ROW_COUNT = 50  # the leading rows from which the format is inferred
_SEPARATORS = ",;\t| "

type Rows = dict[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Table:
    """The non-empty rows of a file.

    Attributes:
      location: names the file in messages.
      headings: one for each column, and empty where the file has none.
      line_numbers: the first line of each row.
      columns: the stripped cells of each column.
    """

    location: str
    headings: list[str]
    line_numbers: list[int]
    columns: list[list[str]]

    def create_error(self, row: int, problem: str) -> UserError:
        """Creates an error that names the line of `row`."""
        return UserError(f"Line {self.line_numbers[row]} of {self.location} {problem}")

    def describe_column(self, column: int) -> str:
        """Returns the column's quoted heading, or else its number from 1."""
        return repr(self.headings[column]) if self.headings[column] else str(column + 1)

    def find_column(self, heading: str, parameter: str) -> int:
        """Returns the index of the column with this heading, or with this number from 1."""
        indices = range(len(self.headings))
        heading = normalize_unicode(heading)
        matches = (
            [i for i in indices if self.headings[i] == heading]
            or [i for i in indices if self.headings[i].casefold() == heading.casefold()]
            or [i for i in indices if str(i + 1) == heading]
        )
        if len(matches) != 1:
            raise UserError(
                f"`{parameter}` is {heading!r}, which matches {len(matches)} columns of "
                f"{self.location}. Its columns are {', '.join(map(self.describe_column, indices))}."
            )
        return matches[0]


def _iterate_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each non-empty row."""
    if strict and separator != " ":  # strict mode would reject padding after a closing quote
        text = re.sub(rf'" +(?=[{separator}]|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line_number = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(line_number) from error


def parse_rows(file: Entry, is_key: Callable[[str], bool]) -> Rows:
    """Parses a UTF-8 file with the separator that isolates the most keys.

    Args:
      file: the file to parse.
      is_key: recognises a cell that only a data row has, such as an image's file name.

    Returns:
      The non-empty rows, by line number.
    """
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file.location} is not UTF-8 text. Save it as CSV UTF-8.") from error
    text = re.sub(r"\r\n?", "\n", text).replace("\0", "")  # fixed-width exports pad with NUL

    def score_separator(separator: str) -> tuple[int, int]:
        sample = itertools.islice(_iterate_rows(text, separator, False), SAMPLE_ROW_COUNT)
        rows = [cells for _, cells in sample]
        key_count = sum(any(map(is_key, cells)) for cells in rows)
        split_count = sum(len(cells) > 1 for cells in rows)
        return key_count, -1 if separator == " " else split_count  # paths may contain spaces

    try:
        return dict(_iterate_rows(text, max(_SEPARATORS, key=score_separator), True))
    except csv.Error as error:
        raise UserError(
            f"Line {error} of {file.location} has an unclosed or misplaced quote. Correct it."
        ) from error


def create_table(
    location: str,
    rows: Rows,
    is_data_row: Callable[[list[str]], bool],
    is_heading: Callable[[str], bool] = lambda cell: False,
) -> Table:
    """Separates the title lines and the headings from the data rows.

    The heading row precedes the first row that satisfies `is_data_row`. Of several such rows it is
    the one with the most cells that satisfy `is_heading`, then the widest, then the first. Every
    later row is data, so that an invalid first row raises an error instead of being skipped.
    """
    sample = itertools.islice(rows, SAMPLE_ROW_COUNT)
    preamble = list(itertools.takewhile(lambda line: not is_data_row(rows[line]), sample))

    def score_heading_row(line: int) -> tuple[bool, int, int]:
        cell_count = sum(map(bool, rows[line]))
        return cell_count > 1, sum(map(is_heading, rows[line])), cell_count

    heading_line = max(preamble, key=score_heading_row, default=0)
    headings = rows.get(heading_line, [])
    data = {line: row for line, row in rows.items() if line > heading_line and row != headings}
    if not data:
        raise UserError(f"{location} has no data rows.")
    titles = [line for line in preamble if line < heading_line]
    if sum(map(bool, headings)) == 1 and all(row[0] and any(row[1:]) for row in data.values()):
        titles.append(heading_line)  # one cell above several columns
        headings = []
    warn_skipped(location, "title lines", [f"line {line}" for line in titles])
    columns = list(itertools.zip_longest(headings, *data.values(), fillvalue=""))
    return Table(
        location=location,
        headings=[normalize_unicode(column[0]) for column in columns],
        line_numbers=list(data),
        columns=[list(column[1:]) for column in columns],
    )
