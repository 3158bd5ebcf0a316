"""Tables as people save them: find the delimiter and the header, and keep each row's line number."""

import csv
import dataclasses
import difflib
import io
import itertools
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, cast

import numpy as np
import pandas as pd

from rsjax.core import InputError, RsjaxWarning, check_memory
from rsjax.io.files import decode
from rsjax.mdp import Sense

_MOST_TITLE_LINES = 200
_DELIMITERS = ",;\t| "
_BYTES_PER_CELL = 40  # At the peak of loading.
_SEPARATOR = "\x1f"  # Between the cells of a table that has been made regular.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060\x1a"
_OVERFLOW = re.compile(r"e\+?0*[1-9]\d\d")  # An exponent that may have made a number infinite.
# pandas rounds correctly only on request until 3.1, which deprecates the request.
_ROUNDING = {"float_precision": "round_trip"} if [*map(int, pd.__version__.split(".")[:2])] < [3, 1] else {}
_RULE = re.compile(r"|:?[-=]{2,}:?|```\w*")
_UNREMARKABLE = re.compile(r"|x\d?|unnamed\d*|level\d|index|id|row|rownames|notes?|comments?|description|remarks?")
_FOREIGN = (
    ", which rsjax does not read. Write its transitions as a table with the columns state, action, next_state, "
    "probability and reward"
)
# Files that are given in mistake for a table: what each is, a pattern of its content, and the endings of its name.
_OTHER_FORMATS = (
    ("a workbook or an archive; save the sheet as CSV", rb"\A(PK\x03\x04|\xd0\xcf\x11\xe0)", ""),
    ("packed with tar, Zstandard or 7-Zip; unpack it first", rb"\A(.{,257}ustar|\(\xb5/\xfd|7z\xbc\xaf)", ""),
    ("a single array; save the transitions and rewards together with numpy.savez", rb"\A\x93NUMPY", ""),
    ("a pickle, which is never loaded; save it as CSV or .npz", rb"\A\x80[\x02-\x05]", ""),
    ("in Octave's own format; save it with: save -v7 model.mat P R", rb"\A(# Created by Octave|Octave-1-)", ""),
    (f"a Storm model in the DRN format{_FOREIGN}", rb"^@nr_states\b|^@model\s+state \d", ".drn"),
    ('not a whole JANI model, since it has no "jani-version"', rb'"automata"\s*:', ".jani"),
    ("not a whole PRISM model, since it has no endmodule", rb"^[ \t]*module[ \t]+\w+\s*$", ".prism .pm .nm .sm"),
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
    # The roles that hold amounts, which share one decimal mark. The spelling of any other cell may matter.
    amounts: Sequence[str] = ()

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
    # For each role, numbers that can be read in only one way, or text without padding, or a mixture. Text is
    # categorical, so that the readers in `cells.py` look at each distinct cell once. An empty amount may be NaN.
    cells: Mapping[str, pd.Index]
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
        if rows.dtype == bool and rows.all():
            return self
        cells = {role: column[rows] for role, column in self.cells.items()}
        return dataclasses.replace(self, cells=cells, lines=self.lines[rows])

    def replace(self, **cells: np.ndarray) -> Self:
        """The table with these columns in place of its own."""
        return dataclasses.replace(
            self, cells={**self.cells, **{role: pd.Index(cells[role], dtype=object) for role in cells}}
        )

    def empty(self, role: str) -> np.ndarray:
        """Which cells of a column are empty."""
        return self.cells[role].isna() | (self.cells[role] == "")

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
        return _parse(decode(content, name), name, columns)
    except InputError:
        head = content[:1_000_000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
        kinds = [kind for kind, pattern, _ in _OTHER_FORMATS if re.search(pattern, head, re.M)]
        kinds += [kind for kind, _, endings in _OTHER_FORMATS if Path(name).suffix.lower() in endings.split()]
        if kinds:
            raise InputError(f"{name} is {kinds[0]}.") from None
        raise


def _parse(text: str, name: str, columns: Columns) -> Sheet:
    for character in _INVISIBLE:
        text = text.replace(character, "")
    text = unicodedata.normalize("NFC", text)
    top = [line[0] for line in itertools.islice(re.finditer(".*\n?", text), _MOST_TITLE_LINES)]
    first, delimiter, headings = _find_header(top, name, columns)
    text = text[len("".join(top[: first + 1]).removesuffix("\n")) :]
    body = _Body(text, text.count("\n"), name, first + 1, delimiter, headings)
    body.check_size(_BYTES_PER_CELL)
    sheet = body.read(*body.without_fillers(), delimiter.replace(" ", r"\s+"), columns)
    return sheet or cast(Sheet, body.read(*body.made_regular(columns), _SEPARATOR, columns))


@dataclasses.dataclass(frozen=True)
class _Body:
    """The text below a header. pandas reads it, as it stands if it can, and otherwise once it has been made regular."""

    text: str  # From the header's line break on.
    length: int  # In lines.
    name: str
    header: int  # The header's line.
    delimiter: str
    headings: list[str]

    def check_size(self, per_cell: int) -> None:
        """Refuse a table that would not fit in memory at this many bytes for each cell."""
        needed = per_cell * len(self.headings) * self.length + 4 * len(self.text)
        check_memory(f"reading {self.name}", needed, "Leave out the columns and the rows that are not needed.")

    def without_fillers(self) -> tuple[bytes, np.ndarray]:
        """The lines that are not a `_filler`, and their numbers."""
        text, kept, dropped, line, end = self.text, [], [], -1, 0
        heading = re.escape(next(filter(None, self.headings)))
        for suspect in re.finditer(rf"\n([^\w\n]*(?:(?:#|```|{heading}\W).*)?)$", text, re.M):
            _, row = next(_rows([suspect[1][:10_000]], 0, self.delimiter, self.name), (0, []))
            if _filler(row, self.headings) and suspect[1].count('"') % 2 == 0:
                dropped.append(line := line + text.count("\n", end, suspect.end()))
                kept.append(text[end : suspect.start()])
                end = suspect.end()
        lines = self.header + 1 + np.delete(np.arange(self.length), dropped)
        return "".join([*kept, text[end:]]).encode(), lines  # pandas skips the empty first line.

    def made_regular(self, columns: Columns) -> tuple[bytes, np.ndarray]:
        """The rows with one cell for each heading, and their lines. A row with too few or too many is refused."""
        name, delimiter, headings = self.name, self.delimiter, self.headings
        self.check_size(4 * _BYTES_PER_CELL)
        found = _rows(io.StringIO(self.text[1:]), self.header, delimiter, name)
        if not (rows := {line: tuple(row) for line, row in found if not _filler(row, headings)}):
            raise InputError(f"{name} has a header on line {self.header} and no rows below it; add the rows.")
        start = int(_has_row_names(headings, rows.values()))
        needed = start + max(_assign(headings, f"{name}, line {self.header}", columns)[0].values()) + 1
        end, blank = start + len(headings), ("",) * len(headings)
        for line, row in rows.items():
            if len(row) < needed or any(row[end:]):
                fix = "Complete the row, or start the line with # if it is a remark."
                if len(row) > end:
                    fix = f"Put quotes round a value that holds {delimiter!r}."
                raise InputError(
                    f"{name}, line {line}: {shorten(delimiter.join(row))} has {len(row)} cell{'s' * (len(row) > 1)}, "
                    f"and the header has {end}. {fix}"
                )
        writer = csv.writer(written := io.StringIO(), delimiter=_SEPARATOR)
        writer.writerows((row + blank)[start:end] for row in rows.values())
        return written.getvalue().encode(), np.array(list(rows))

    def read(self, content: bytes, lines: np.ndarray, separator: str, columns: Columns) -> Sheet | None:
        """The table, or None unless `content` has a row for each of these lines, with a cell for each heading."""
        if not len(lines):
            return None
        positions, ignored = _assign(self.headings, f"{self.name}, line {self.header}", columns)
        shown = re.search(r"\b0([.,])\d", self.text[:100_000])
        mark = shown[1] if shown and self.delimiter != "," else ""
        blanks = {positions[role]: [""] for role in columns.amounts if role in positions}
        options = {"sep": separator, "decimal": mark or ".", "header": None, "skipinitialspace": True}
        options |= {"keep_default_na": False, "na_values": blanks, "low_memory": False, **_ROUNDING}
        try:
            frame = pd.read_csv(io.BytesIO(content), **options)
        except pd.errors.ParserError:
            return None
        if frame.shape != (len(lines), len(self.headings)):
            return None
        found = {role: frame[position] for role, position in positions.items()}
        if spelt := [positions[role] for role in self._misread(found, columns, mark)]:
            texts = pd.read_csv(io.BytesIO(content), usecols=spelt, dtype=object, **options)
            found = {role: texts.get(position, found[role]) for role, position in positions.items()}
        sheet = Sheet(self.name, _cells(found, columns), lines, "line", self.delimiter, ignored)
        padded = sheet.empty(max(positions, key=positions.__getitem__)).any()  # pandas fills up a row that is short.
        short = padded and separator != _SEPARATOR and content.count(separator.encode()) != frame.size - len(frame)
        return None if short else sheet

    def _misread(self, found: Mapping[str, pd.Series], columns: Columns, mark: str) -> list[str]:
        """The columns that pandas has converted although their spelling may matter, as that of 007 or 1.500 can."""
        amounts = [found[role] for role in columns.amounts if role in found]
        plain = all(column.dtype.kind in "if" for column in amounts)
        if plain and any(np.isinf(column).any() for column in amounts):
            plain = not _OVERFLOW.search(self.text.lower())
        if plain and self.delimiter != ",":  # Then only a number below 1 shows that the mark is a decimal one.
            plain = bool(mark) and any(column.abs().between(0, 1, "neither").any() for column in amounts)
        zeros = re.search(rf"0[0-9](?<![0-9.{mark}]0.)(?<![eE][+-]0.)", self.text) is not None

        def sure(role: str, column: pd.Series) -> bool:
            if column.dtype.kind == "i":
                return role in columns.amounts or not zeros
            return (plain and role in columns.amounts) or pd.api.types.infer_dtype(column) == "string"

        return [role for role, column in found.items() if not sure(role, column)]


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
    cells = _cells({role: series[position][1] for role, position in positions.items()}, columns)
    labels = frame.index.to_numpy(None if frame.index.dtype.kind == "i" else object)
    sheet = Sheet(name, cells, labels, "row", ",", ignored)
    filled = ~np.all([sheet.empty(role) for role in cells], axis=0)
    if not filled.any():
        raise InputError(f"{name} has no rows; add the rows.")
    return sheet.select(filled)


def shorten(text: object) -> str:
    """A cell or line in quotes, cut to fit in a message."""
    return repr(f"{text[:60]}..." if isinstance(text, str) and len(text) > 63 else text)


def _cells(found: Mapping[str, pd.Series], columns: Columns) -> dict[str, pd.Index]:
    """Columns as `Sheet.cells` has them."""

    def convert(role: str, values: pd.Series) -> pd.Index:
        if values.dtype.kind in "if" and (role in columns.amounts or not values.hasnans):
            return pd.Index(values.astype(np.int64 if values.dtype.kind == "i" and not values.hasnans else np.float64))
        if values.dtype == object and pd.api.types.infer_dtype(values) != "string":  # A list has no hash.
            values = pd.Series(map(_cell, values), values.index, object).mask(values.isna().to_numpy())
        codes, distinct = pd.factorize(values)  # A missing value has the code -1.
        merged, distinct = pd.factorize(np.array([*map(_cell, distinct.tolist()), ""], object))
        return pd.CategoricalIndex(pd.Categorical.from_codes(merged[codes], pd.Index(distinct, dtype=object)))

    return {role: convert(role, values) for role, values in found.items()}


def _cell(value: object) -> object:
    if type(value) is str and value.isascii() and "'" not in value:
        return value.strip()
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


def _rows(lines: Iterable[str], first: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row of the lines that follow line `first`, with the number of the line on which it starts."""
    body = (line.replace("\t", " ").strip() if delimiter == " " else line for line in lines)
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
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if line.strip() and (delimiter in line or delimiter == ",")
    ]
    if not found:
        raise InputError(f"{name} is empty; it needs a header and rows.")

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, bool]:
        index, delimiter, headings = candidate
        return len(columns.missing(headings)), delimiter == " ", lines[index].startswith("#")

    index, delimiter, headings = next((line for line in found if not any(fit(line))), None) or min(found, key=fit)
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


def _has_row_names(headings: Sequence[str], rows: Collection[tuple[str, ...]]) -> bool:
    """Whether every row starts with a distinct name that has no heading, as R's write.table leaves it."""
    return all(len(row) == len(headings) + 1 and row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows)
