"""Numbers and ids as people write them in a table's cells."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

import numpy as np

from rsjax.io.sheet import Row, Sheet, shorten, warn
from rsjax.mdp import Id
from rsjax.mdp.inputs import FORBIDDEN, probability_array

EVERY = "*"
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_TYPOGRAPHY = str.maketrans({"−": "-", "–": "-", "’": "'", "\xa0": " ", "\u202f": " ", "\u2009": " ", "⁄": "/"})
_CURRENCY = re.compile(r"\s*(?:[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b)\s*")
_FRACTION = re.compile(r"([+-]?\d{1,15}) ?/ ?(\d{1,15})")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '])(?:\d{2,3}\1)*\d{3}")
_INFINITE = re.compile(r"inf|infinity|infty|∞|1\.#inf0*", re.I)
_AMOUNTS = ("probability", "reward", "cost", "terminal_reward", "terminal_cost")
_MOST_DIGITS = 30
_NO_VALUE = ("", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")
_NO_NUMBER = ("NA", "N/A", "NaN", "nan", "NULL", "null", "None", "<NA>")
_TRUE, _FALSE = ("1", "1.0", "true", "t", "yes", "y"), ("", "0", "0.0", "false", "f", "no", "n")

_Value = TypeVar("_Value")


def read_numbers(sheet: Sheet, role: str, *, thousands: bool = True) -> np.ndarray:
    """A column of finite numbers.

    A cell such as 1,234 is read by the decimal mark that the file's other numbers show, and refused if they show none
    or both. Without `thousands` its mark is always decimal.
    """
    thousands = thousands and any(map(_EITHER_WAY.fullmatch, _digits(sheet, role)))
    marks = (_decimal_marks(sheet, *_AMOUNTS) if thousands else []) or ([] if sheet.delimiter == ";" else ["assumed"])

    def read(cell: Id) -> float:
        if cell == "":
            raise ValueError("fill it in")
        value = _number(cell, marks if thousands else None) if isinstance(cell, str) else float(cell)
        if not math.isfinite(value):
            raise ValueError("it must be a finite number")
        return value

    values = np.array(_each(sheet, role, read), np.float64)
    if thousands and not _decimal_marks(sheet, role):  # Then only another column's marks vouch for a thousands mark.
        for row in np.flatnonzero(np.abs(values) >= 1000):
            if isinstance(cell := sheet.cells[role][row], str) and _EITHER_WAY.fullmatch(_unwrap(cell)[0]):
                warn(f"{sheet.where(row)}: {role} {cell} was read as {values[row]:g}, {marks[0]!r} marking decimals.")
                break
    return values


def read_probabilities(sheet: Sheet, excused: np.ndarray | bool = False) -> np.ndarray:
    """The probability column. A row that is `excused` may hold anything, which is NaN unless it is a number."""

    def lenient(cell: Id) -> float:
        try:
            return _number(str(cell), None)
        except ValueError:
            return math.nan

    excused, values = np.broadcast_to(excused, len(sheet.lines)), np.zeros(len(sheet.lines))
    values[excused] = _each(sheet.select(excused), "probability", lenient)
    values[~excused] = read_numbers(sheet.select(~excused), "probability", thousands=False)
    return probability_array("probability", values, finite=False)


def read_infinite(sheet: Sheet) -> np.ndarray:
    """Which rows have a reward of -inf, or a cost of inf. The other infinity is refused."""
    sense = sheet.sense

    def read(cell: Id) -> bool:
        text, divisor = _unwrap(str(cell))
        if (infinite := bool(_INFINITE.fullmatch(text))) and divisor * math.inf != FORBIDDEN[sense]:
            raise ValueError(f"it must be a finite number, or {FORBIDDEN[sense]} if the action does not exist")
        return infinite

    return np.array(_each(sheet, sense, read), bool)


def read_flags(sheet: Sheet, role: str) -> np.ndarray:
    """A column of true and false. An empty cell is false, and so is every row if there is no such column."""

    def read(cell: Id) -> bool:
        if str(cell).lower() not in _TRUE + _FALSE:
            raise ValueError("it must be true or false, or 1 or 0")
        return str(cell).lower() in _TRUE

    return np.array(_each(sheet, role, read), bool) if role in sheet.cells else np.zeros(len(sheet.lines), bool)


def read_ids(sheet: Sheet, *roles: str, wildcards: bool = False) -> tuple[tuple[Id, ...], list[np.ndarray]]:
    """The ids in these columns, in order, and each column as indices into them.

    Whole numbers become ints however they are spelled, except with leading zeros: 007 stays text. With `wildcards`,
    * is no id, and its index is -1.
    """
    # 7,0 is the number 7, unless another id, such as 7,1, shows that these are coordinates.
    commas = {cell for role in roles for cell in sheet.cells[role] if isinstance(cell, str) and "," in cell}
    decimal = all(re.fullmatch(r"-?\d+,00?", cell) for cell in commas)

    def read(cell: Id) -> Id:
        if cell in _NO_VALUE:
            raise ValueError("fill it in")
        return to_id(cell.partition(",")[0] if decimal and cell in commas else cell)

    columns = [_each(sheet, role, read) for role in roles]
    ids = sorted({item for column in columns for item in column} - ({EVERY} if wildcards else set()), key=_order)

    def refuse(item: Id, message: str) -> Exception:
        role, column = next((role, column) for role, column in zip(roles, columns, strict=True) if item in column)
        return sheet.error(column.index(item), f"{role} is {shorten(item)}{message}.")

    values: dict[Decimal, Id] = {}
    for item in ids:
        if (value := id_value(item)) is not None and values.setdefault(value, item) != item:
            raise refuse(item, f", and elsewhere {values[value]!r}; spell one id one way, or rename one of two")
    names = [item for item in ids if id_value(item) is None]
    if values and names and all(item in _NO_NUMBER for item in names):
        raise refuse(names[0], ", among ids that are numbers; fill it in")
    index = {item: position for position, item in enumerate(ids)}
    return tuple(ids), [np.array([index.get(item, -1) for item in column], np.int64) for column in columns]


def describe(sheet: Sheet, row: Row, *roles: str) -> str:
    """A row's ids in those of these columns that the table has, for a message."""
    return ", ".join(f"{role} {to_id(sheet.cells[role][row])!r}" for role in sheet.roles(*roles))


def group_rows(sheet: Sheet, *roles: str) -> np.ndarray:
    """A number from 0 for each row, shared by the rows that agree in those of these columns that the table has."""
    group = np.zeros(len(sheet.lines), np.int64)
    for role in sheet.roles(*roles):
        ids, (index,) = read_ids(sheet, role)
        group = np.unique(group * len(ids) + index, return_inverse=True)[1]
    return group


def to_id(cell: object) -> Id:
    """The id in one cell.

    >>> [to_id(cell) for cell in ["7", "7.0", "7e+00", "007", "0.5", "1.10", "1/2"]]
    [7, 7, 7, '007', 0.5, '1.10', '1/2']
    """
    text = str(cell)
    value = id_value(text)
    if value is None or re.match(r"[+-]?0\d", text) or value.adjusted() > _MOST_DIGITS:
        return text
    if value == value.to_integral_value():
        return int(value)
    return float(value) if repr(float(value)) == text else text


def id_value(item: Id) -> Decimal | None:
    """The number that an id spells, if it spells one."""
    text = str(item).translate(_TYPOGRAPHY)
    return Decimal(text) if _PLAIN.fullmatch(text) and not re.fullmatch(r"\d+[eE]\d+", text) else None


def _order(item: Id) -> tuple[int, Decimal | str, str]:
    """Numbers by value, then names with their digits read as numbers, so that s2 comes before s10."""
    if (value := id_value(item)) is not None:
        return 0, value, str(item)
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(item).casefold()), str(item)


def _each(sheet: Sheet, role: str, read: Callable[[Id], _Value]) -> list[_Value]:
    """`read` of every cell of a column, called once for each distinct cell."""
    column = sheet.cells[role].tolist()
    known = {}
    for cell in dict.fromkeys(column):
        try:
            known[cell] = read(cell)
        except ValueError as error:
            shown = "empty" if cell == "" else shorten(cell)
            raise sheet.error(column.index(cell), f"{role} is {shown}; {error}.") from None
    return [known[cell] for cell in column]


def _decimal_marks(sheet: Sheet, *roles: str) -> list[str]:
    """The decimal marks that these columns show beyond doubt."""
    texts = (text for role in sheet.roles(*roles) for text in _digits(sheet, role))
    return sorted({mark for text in texts if not _EITHER_WAY.fullmatch(text) and (mark := _own_mark(text))})


def _digits(sheet: Sheet, role: str) -> set[str]:
    """The digits of each distinct cell of a column that is text."""
    return {_unwrap(cell)[0] for cell in set(sheet.cells[role]) if isinstance(cell, str)}


def _own_mark(text: str) -> str | None:
    """The decimal mark of a number that is not written like 1,234."""
    last = max(".,", key=text.rfind)
    if last not in text:
        return None
    return last if text.count(last) == 1 else ".,".replace(last, "")


def _unwrap(cell: str) -> tuple[str, float]:
    """The digits of a cell, and the divisor that its sign, brackets and percent sign stand for."""
    text, divisor = _CURRENCY.sub("", cell.translate(_TYPOGRAPHY)).removeprefix("'"), 1.0
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1].strip(), -1.0
    elif text.startswith(("-", "+")):
        text, divisor = text[1:].strip(), -1.0 if text[0] == "-" else 1.0
    elif text.endswith("-"):
        text, divisor = text[:-1].strip(), -1.0
    return (text[:-1].strip(), divisor * 100) if text.endswith("%") else (text, divisor)


def _number(cell: str, marks: Sequence[str] | None) -> float:
    """The number in a cell. `marks` are the table's decimal marks, or ["assumed"] for a point that nothing confirms."""
    text, divisor = _unwrap(cell)
    if text.startswith(("-", "+")):
        raise ValueError("it has two signs, so write it with one")
    if (fraction := _FRACTION.fullmatch(text)) and int(fraction[2]):
        return int(fraction[1]) / int(fraction[2]) / divisor
    mark = _own_mark(text) or "."
    if marks is not None and (either := _EITHER_WAY.fullmatch(text)):
        if marks in (["."], [","]):
            mark = marks[0]
        elif marks != ["assumed"] or either[1] == ",":
            decimal, whole = text + "0", text.replace(either[1], "")
            raise ValueError(f"its {either[1]!r} may mark decimals or thousands, so write {decimal} or {whole}")
    whole, _, rest = text.partition(mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"\D", "", whole)
    plain = f"{whole}.{rest}" if mark in text else whole
    if not _PLAIN.fullmatch(plain):
        dated = re.fullmatch(r"\d+[-/. ]+[A-Z][a-z]{2}|[A-Z][a-z]{2}[-/. ]\d+|\d+[-/.]\d+[-/.]\d+[ \d:]*", text)
        raise ValueError(
            "a spreadsheet seems to have turned it into a date, so type it again as a decimal"
            if dated
            else "it must be a finite number, such as 0.25, 1/4 or 25%"
        )
    return float(Decimal(plain) / Decimal(divisor))
