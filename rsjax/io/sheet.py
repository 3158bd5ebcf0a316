"""Tables as people save them: find the delimiter and the header, and keep each row's line number."""

import csv
import dataclasses
import difflib
import io
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from rsjax.core import InputError, RsjaxWarning
from rsjax.io.files import decode
from rsjax.mdp import Sense

_MOST_TITLE_LINES = 200
_DELIMITERS = ",;\t| "
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
_RULE = re.compile(r"|:?[-=]{2,}:?|```\w*")
_UNREMARKABLE = re.compile(r"|x\d?|unnamed\d*|level\d|index|id|row|rownames|notes?|comments?|description|remarks?")
_FOREIGN = (
    ", which rsjax does not read. Write its transitions as a table with the columns state, action, next_state, "
    "probability and reward"
)
# Files that are given in mistake for a table: what each is, a pattern of its content, and the endings of its name.
_OTHER_FORMATS = (
    ("a workbook or an archive; save the sheet as CSV", rb"\A(PK\x03\x04|\xd0\xcf\x11\xe0)", ""),
    ("compressed; unpack it first", rb"\A(\x1f\x8b|\xfd7zXZ|BZh9)", ""),
    ("a single array; save the transitions and rewards together with numpy.savez", rb"\A\x93NUMPY", ""),
    ("a pickle, which is never loaded; save it as CSV or .npz", rb"\A\x80[\x02-\x05]", ""),
    ("in Octave's own format; save it with: save -v7 model.mat P R", rb"\A(# Created by Octave|Octave-1-)", ""),
    (f"a Storm model in the DRN format{_FOREIGN}", rb"^@nr_states\b|^@model\s+state \d", ".drn"),
    (f"a JANI model, for Storm or Modest{_FOREIGN}", rb'"jani-version"\s*:', ".jani"),
    (f"a model in the PRISM language{_FOREIGN}", rb"\bendmodule\b|^[ \t]*module[ \t]+\w+\s*$", ".prism .pm .nm .sm"),
    (f"a model in Cassandra's POMDP or MDP format{_FOREIGN}", rb"^[ \t]*(values ?: *(reward|cost)|T ?:.*:)", ".pomdp"),
    (
        f"part of a PRISM or Storm model in their explicit format{_FOREIGN}",
        rb"\A\s*(mdp|dtmc|ctmc)\s+\d+ \d+ |\A# Transitions \(",
        ".tra .sta .lab .srew .trew .rew",
    ),
)

Row = int | np.integer


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns of one kind of table."""

    # For each role, the headings that stand for it, in lower case with only letters and digits.
    names: Mapping[str, Sequence[str]]
    # The roles that must be there. Each entry lists alternatives, of which exactly one is needed.
    required: Sequence[Sequence[str]]
    # Headings that stand for a role only in a table that has no other heading for it.
    fallbacks: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def role(self, heading: str) -> str | None:
        """The role of the column with this heading."""
        key = _key(heading)
        singular = key.removesuffix("s") if len(key) > 3 else key
        return next((role for role, names in self.names.items() if key in names or singular in names), None)

    def roles(self, headings: Sequence[str]) -> list[str | None]:
        """The role of each column of a table."""
        found = [self.role(heading) for heading in headings]
        spare = {name: role for role, names in self.fallbacks.items() if role not in found for name in names}
        return [role or spare.get(_key(heading)) for role, heading in zip(found, headings, strict=True)]

    def missing(self, headings: Sequence[str]) -> list[Sequence[str]]:
        """The required roles that no heading fills."""
        roles = set(self.roles(headings))
        return [choices for choices in self.required if roles.isdisjoint(choices)]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a table, by the role of their column."""

    name: str  # What messages call the table.
    # One object array for each role: text without padding, or numbers that were never text.
    cells: Mapping[str, np.ndarray]
    lines: np.ndarray  # Each row's line in the file, or label in the frame.
    unit: str = "line"  # What messages call a row.
    delimiter: str = ","  # What separated the cells.
    ignored: tuple[str, ...] = ()  # The headings of the other columns.

    @property
    def sense(self) -> Sense:
        """Whether a transition table has rewards or costs, which is also the role of that column."""
        return "cost" if "cost" in self.cells else "reward"

    def where(self, *rows: Row) -> str:
        """Where rows are, for a message."""
        lines = list(dict.fromkeys(str(self.lines[row]) for row in rows))  # A line with * stands for many rows.
        listed = ", ".join(lines[:8]) + (", ..." if len(lines) > 8 else "")
        return f"{self.name}, {self.unit}{'s' * (len(lines) > 1)} {listed}"

    def error(self, row: Row, message: str) -> InputError:
        """The error for a fault in one row."""
        return InputError(f"{self.where(row)}: {message}")

    def select(self, rows: np.ndarray) -> Self:
        """The table with only these rows."""
        cells = {role: column[rows] for role, column in self.cells.items()}
        return dataclasses.replace(self, cells=cells, lines=self.lines[rows])

    def replace(self, **cells: np.ndarray) -> Self:
        """The table with these columns in place of its own."""
        return dataclasses.replace(self, cells={**self.cells, **cells})

    def roles(self, *roles: str) -> list[str]:
        """Those of `roles` that the table has a column for."""
        return [role for role in roles if role in self.cells]

    def warn_of_ignored(self) -> None:
        """Name the columns that were not used, unless they are row numbers or notes."""
        if self.ignored:
            listed = ", ".join(map(repr, self.ignored))
            warn(f"{self.name}: ignored the column{'s' * (len(self.ignored) > 1)} {listed}.")


def warn(message: str) -> None:
    """Tell the user of something in their input that was accepted but may be a slip."""
    warnings.warn(message, RsjaxWarning, stacklevel=2)


def parse_text(content: bytes, name: str, columns: Columns) -> Sheet:
    """The table in a delimited text file. A file of another format is refused by that format's name."""
    try:
        return _parse(unicodedata.normalize("NFC", decode(content, name).translate(_INVISIBLE)), name, columns)
    except InputError:
        head = content[:1_000_000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
        kinds = [kind for kind, pattern, _ in _OTHER_FORMATS if re.search(pattern, head, re.M)]
        kinds += [kind for kind, _, endings in _OTHER_FORMATS if Path(name).suffix.lower() in endings.split()]
        if kinds:
            raise InputError(f"{name} is {kinds[0]}.") from None
        raise


def _parse(text: str, name: str, columns: Columns) -> Sheet:
    lines = io.StringIO(text).readlines()
    first, delimiter, headings = _find_header(lines, name, columns)
    numbered = [(line, row) for line, row in _rows(lines, first + 1, delimiter, name) if not _filler(row, headings)]
    if not numbered:
        raise InputError(f"{name} has a header on line {first + 1} and no rows below it; add the rows.")
    numbers, rows = zip(*numbered, strict=True)
    if _has_row_names(headings, rows):
        headings = ["", *headings]
    positions, ignored = _assign(headings, f"{name}, line {first + 1}", columns)
    needed = max(positions.values()) + 1
    for line, row in numbered:
        if len(row) < needed or any(row[len(headings) :]):
            fix = "Complete the row, or start the line with # if it is a remark."
            if len(row) > len(headings):
                fix = f"Put quotes round a value that holds {delimiter!r}."
            raise InputError(
                f"{name}, line {line}: {shorten(delimiter.join(row))} has {len(row)} cell{'s' * (len(row) > 1)}, and "
                f"the header has {len(headings)}. {fix}"
            )
    cells = {role: np.array([row[position] for row in rows], object) for role, position in positions.items()}
    return Sheet(name, cells, np.array(numbers), "line", delimiter, ignored)


def parse_frame(frame: pd.DataFrame, name: str, columns: Columns) -> Sheet:
    """The table in a pandas frame. Levels of its index count as columns if their names have a role."""
    series = [(str(heading), frame.iloc[:, position]) for position, heading in enumerate(frame.columns)]
    roles = columns.roles([*(heading for heading, _ in series), *map(str, frame.index.names)])
    taken, levels = {*roles[: len(series)], None}, roles[len(series) :]
    for level, (heading, role) in enumerate(zip(frame.index.names, levels, strict=True)):
        if role not in taken:
            series.append((str(heading), frame.index.get_level_values(level).to_series()))
    headings = [heading for heading, _ in series]
    _require_columns(headings, name, columns)
    positions, ignored = _assign(headings, name, columns)
    cells = {}
    for role, position in positions.items():
        column = series[position][1]
        values = (_cell(value) if present else "" for value, present in zip(column, column.notna(), strict=True))
        cells[role] = np.fromiter(values, object, len(column))
    sheet = Sheet(name, cells, np.fromiter(frame.index, object, len(frame)), "row", ",", ignored)
    filled = np.any([column != "" for column in cells.values()], axis=0)
    if not filled.any():
        raise InputError(f"{name} has no rows; add the rows.")
    return sheet.select(filled)


def shorten(text: object) -> str:
    """A cell or line in quotes, cut to fit in a message."""
    return repr(f"{text[:60]}..." if isinstance(text, str) and len(text) > 63 else text)


def _cell(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    return value if type(value) in (int, float) else _clean(unicodedata.normalize("NFC", str(value)))


def _clean(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] + cell[-1] in ("''", "“”", "‘’") else cell


def _key(heading: str) -> str:
    """A heading without its case, punctuation or units. A prime, as in s', reads as "next"."""
    bare = re.sub(r"\(.*\)|\[.*\]", "", _clean(heading).casefold())
    return re.sub(r"[\W_]", "", re.sub(r"['’′]$", "next", bare.strip()))


def _rows(lines: Sequence[str], first: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row from index `first` on, with the number of the line on which it starts."""
    body = (line.replace("\t", " ").strip() if delimiter == " " else line for line in lines[first:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    line = first + 1
    try:
        for row in reader:
            yield line, [_clean(cell) for cell in row]
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Look for a quote that is never closed.") from None


def _find_header(lines: Sequence[str], name: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The index, delimiter and cells of the first line that names every required column, and is not a remark."""
    found = [
        (index, delimiter, next(_rows([line[:10_000].lstrip("# ")], 0, delimiter, name), (0, []))[1])
        for index, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in _DELIMITERS
        if line.strip() and (delimiter in line or delimiter == ",")
    ]
    if not found:
        raise InputError(f"{name} is empty; it needs a header and rows.")

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, bool]:
        index, delimiter, headings = candidate
        return len(columns.missing(headings)), delimiter == " ", lines[index].startswith("#")

    index, delimiter, headings = min(found, key=fit)
    _require_columns(headings, f"{name}, line {index + 1}", columns)
    return index, delimiter, headings


def _require_columns(headings: Sequence[str], where: str, columns: Columns) -> None:
    if not (missing := columns.missing(headings)):
        return
    wanted = ", ".join(" or ".join(choices) for choices in columns.required)
    if len(missing) == len(columns.required):
        raise InputError(f"{where}: {shorten(','.join(headings))} is not a header. Add one that names {wanted}.")
    spare = {_key(heading): heading for heading in headings if columns.role(heading) is None}
    names = [name for role in missing[0] for name in columns.names[role]]
    near = [match for name in names for match in difflib.get_close_matches(name, spare, n=1, cutoff=0.7)]
    fix = f"Is it {spare[near[0]]!r}? Rename it" if near else "Add it, or rename one"
    raise InputError(
        f"{where}: there is no {' or '.join(missing[0])} column among {shorten(','.join(headings))}. {fix}: "
        f"the columns are {wanted}."
    )


def _assign(headings: Sequence[str], where: str, columns: Columns) -> tuple[dict[str, int], tuple[str, ...]]:
    """The position of each role's column, and the headings that have no role."""
    positions: dict[str, int] = {}
    ignored = []
    for position, (heading, role) in enumerate(zip(headings, columns.roles(headings), strict=True)):
        if role is None:
            ignored += [] if _UNREMARKABLE.fullmatch(_key(heading)) else [heading]
            continue
        rivals = next((choices for choices in columns.required if role in choices), [role])
        for other in positions.keys() & rivals:
            raise InputError(
                f"{where}: the columns {headings[positions[other]]!r} and {heading!r} both give the "
                f"{' or '.join(rivals)}; keep one."
            )
        positions[role] = position
    return positions, tuple(ignored)


def _filler(row: list[str], headings: list[str]) -> bool:
    """Whether a row is blank, a rule, a remark, or the header again."""
    if not any(row) or row == headings:
        return True
    if row[0].startswith("#"):  # An id may start with # too, but then its row is full.
        return row[0][1:2] in ("", " ") or sum(map(bool, row)) < sum(map(bool, headings)) - 1
    return all(_RULE.fullmatch(cell) for cell in row)


def _has_row_names(headings: Sequence[str], rows: Sequence[list[str]]) -> bool:
    """Whether every row starts with a distinct name that has no heading, as R's write.table leaves it."""
    return all(len(row) == len(headings) + 1 and row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows)
