"""Selects the path column of a manifest, and reads its labels."""

import dataclasses
import itertools
import re
import unicodedata

from iwml_jax.datasets.readers.entries import normalize_unicode
from iwml_jax.datasets.readers.images import has_image_suffix
from iwml_jax.datasets.readers.layouts import find_split_word, tokenize_name
from iwml_jax.datasets.readers.references import ReferenceResolver
from iwml_jax.datasets.readers.tables import SAMPLE_ROW_COUNT, Table
from iwml_jax.errors import UserError

# The patterns match headings in lower case, without spaces or punctuation.
_PATH_HEADING = re.compile(
    r"(?=.)(image|img|photo|picture)?s?(file)?(path|name|url|uri|id|idcode)?s?|fname"
)
_LABEL_HEADINGS = (  # in order of precedence
    re.compile(r"label"),
    re.compile(r"class|classname|category|wnid"),
    re.compile(r"labels|classes|(label|category)name|choice|tags?|species|breed|diagnosis|dx"),
    re.compile(r"(label|class|category)(id|idx|index)|target|y"),
)
_INDEX_HEADING = re.compile(r"unnamed\d*|index|idx")
_SPLIT_HEADING = re.compile(r"split|set|subset|k?fold|partition|usage|is(valid|train|test)")
_MISSING_LABELS = {"", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_ONE = re.compile(r"1(\.0*)?(e\+?0+)?|true", re.IGNORECASE)
_ZERO = re.compile(r"0(\.0*)?(e\+?0+)?|false|", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class ManifestColumns:
    """Selects a manifest's columns, each by its heading or its number from 1. None infers it.

    Attributes:
      path_column: the column of image paths, file names or ids.
      label_column: the column of labels, or several one-hot columns separated by commas.
    """

    path_column: str | None = None
    label_column: str | None = None


def _match_heading(pattern: re.Pattern[str], heading: str) -> bool:
    return pattern.fullmatch(re.sub(r"[\W_]", "", heading.lower())) is not None


def _is_label_heading(heading: str) -> bool:
    return any(_match_heading(pattern, heading) for pattern in _LABEL_HEADINGS)


def is_heading(cell: str, columns: ManifestColumns) -> bool:
    """Returns whether `cell` is a usual or a requested heading of a path or label column."""
    is_requested = not cell.isdigit() and cell in (columns.path_column, columns.label_column)
    return is_requested or _match_heading(_PATH_HEADING, cell) or _is_label_heading(cell)


def _is_index_column(table: Table, column: int) -> bool:
    """Recognises the row index that pandas and R export."""
    heading = table.headings[column]
    is_unnamed = column == 0 and not heading and any(table.headings)
    is_numeric = all(map(str.isdigit, table.columns[column]))
    return is_numeric and (is_unnamed or _match_heading(_INDEX_HEADING, heading))


def select_path_column(table: Table, resolver: ReferenceResolver, requested: str | None) -> int:
    """Returns the index of the highest-ranked column whose cells refer to files."""
    if requested is not None:
        return table.find_column(requested, "path_column")
    samples = [column[:SAMPLE_ROW_COUNT] for column in table.columns]

    def rank_column(column: int) -> tuple[bool, bool, bool]:
        has_heading = _match_heading(_PATH_HEADING, table.headings[column])
        is_numeric = all(map(str.isdigit, samples[column]))  # row numbers also match `1.png`
        has_suffix = any(map(has_image_suffix, samples[column]))
        return has_heading and not is_numeric, has_suffix, has_heading

    def resolve_sample(column: int) -> tuple[str, ...]:
        matches = [resolver.find(cell) for cell in samples[column] if cell]
        return tuple(files[0].location for files in matches if files)

    candidates = [
        column
        for column, heading in enumerate(table.headings)
        if not _is_label_heading(heading) and not _is_index_column(table, column)
    ]
    candidates.sort(key=rank_column, reverse=True)
    for (_, has_suffix, _), columns in itertools.groupby(candidates, rank_column):
        locations = {column: resolve_sample(column) for column in columns}
        resolved = [column for column in locations if locations[column]]
        if len({locations[column] for column in resolved}) > 1:
            raise UserError(
                f"{table.location} has several columns of image paths: "
                f"{', '.join(map(table.describe_column, resolved))}. Set `path_column` to one."
            )
        if resolved:
            return resolved[0]
        for column in locations if has_suffix else ():
            if not any("://" in cell for cell in samples[column]):
                return column  # its files are missing, and no other column may replace them
    raise UserError(
        f"{table.location} has no column of image paths, or of names of images below its "
        "directory. Move it next to the images, or set `path_column`."
    )


def _list_label_candidates(table: Table, path_column: int) -> list[int]:
    """Lists the non-empty columns that are not paths, row identifiers or split assignments."""

    def is_candidate(column: int) -> bool:
        heading = table.headings[column]
        cells = table.columns[column]
        is_identifier = tokenize_name(heading)[-1:] == ["id"] and len(set(cells)) == len(cells)
        return (
            any(cells)
            and not all(map(has_image_suffix, cells))
            and not _is_index_column(table, column)
            and not _match_heading(_SPLIT_HEADING, heading)
            and (_is_label_heading(heading) or not is_identifier)
        )

    def is_unheaded_metadata(column: int) -> bool:
        cells = table.columns[column]
        is_counter = any(
            all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1)
        )
        return not table.headings[column] and (is_counter or all(map(find_split_word, set(cells))))

    candidates = [i for i in range(len(table.columns)) if i != path_column and is_candidate(i)]
    return [column for column in candidates if not is_unheaded_metadata(column)] or candidates


def _is_binary_column(table: Table, column: int) -> bool:
    is_binary = all(_ONE.fullmatch(cell) or _ZERO.fullmatch(cell) for cell in table.columns[column])
    return bool(table.headings[column]) and is_binary


def _decode_one_hot(table: Table, columns: list[int]) -> list[str]:
    labels = []
    for row in range(len(table.line_numbers)):
        active = [i for i in columns if _ONE.fullmatch(table.columns[i][row])]
        if len(active) != 1:
            raise table.create_error(
                row,
                f"has a 1 in {len(active)} of the one-hot label columns, and needs exactly one. "
                "Correct it, or set `label_column`.",
            )
        labels.append(table.headings[active[0]])
    return labels


def _read_label_column(table: Table, column: int) -> list[str]:
    for later_column in range(column + 1, len(table.columns)) if table.headings[column] else ():
        cells = table.columns[later_column]
        if not table.headings[later_column] and any(cells):
            raise table.create_error(
                next(row for row, cell in enumerate(cells) if cell),
                "has a cell with no heading. Add one, or quote labels that contain the separator.",
            )
    return table.columns[column]


def _select_label_cells(table: Table, path_column: int, requested: str | None) -> list[str]:
    if requested is not None and "," in requested and requested not in table.headings:
        columns = [table.find_column(name.strip(), "label_column") for name in requested.split(",")]
        return _decode_one_hot(table, columns)
    if requested is not None:
        return _read_label_column(table, table.find_column(requested, "label_column"))
    candidates = _list_label_candidates(table, path_column)
    is_one_hot = len(candidates) > 1 and all(_is_binary_column(table, i) for i in candidates)
    # A one-hot column may be named after a class such as `tag`, so only `label` overrides it.
    for pattern in _LABEL_HEADINGS[:1] if is_one_hot else _LABEL_HEADINGS:
        matches = [i for i, name in enumerate(table.headings) if _match_heading(pattern, name)]
        if matches:
            candidates = matches
            is_one_hot = False
            break
    if is_one_hot:
        return _decode_one_hot(table, candidates)
    if len(candidates) == 1:
        return _read_label_column(table, candidates[0])
    if not candidates:
        raise UserError(f"{table.location} has no label column. Add one, or set `label_column`.")
    raise UserError(
        f"{table.location} has {len(candidates)} columns that could be the labels: "
        f"{', '.join(map(table.describe_column, candidates))}. Set `label_column` to one, or to "
        "the one-hot columns separated by commas."
    )


def read_labels(table: Table, path_column: int, requested: str | None = None) -> list[str]:
    """Returns each row's label, from the requested column, an inferred one or one-hot columns."""
    labels = []
    spellings: dict[str, str] = {}
    for row, cell in enumerate(_select_label_cells(table, path_column, requested)):
        if "\n" in cell and any(map(has_image_suffix, re.split(r"[\n,;\t|]", cell))):
            raise table.create_error(row, "has a quote that encloses later rows. Correct it.")
        label = normalize_unicode(" ".join(cell.split()))
        if label in _MISSING_LABELS:
            raise table.create_error(
                row, f"has no label ({label!r} means missing). Add one, or remove the line."
            )
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise table.create_error(row, f"has control characters in {label!r}. Remove them.")
        # The two cases of a single letter are distinct classes in character data sets.
        key = label if len(label) == 1 else label.casefold().removesuffix(".0")
        if spellings.setdefault(key, label) != label:
            raise table.create_error(
                row,
                f"has the label {label!r}, and an earlier line has {spellings[key]!r}. Use one "
                "spelling, or rename one class.",
            )
        labels.append(label)
    return labels
