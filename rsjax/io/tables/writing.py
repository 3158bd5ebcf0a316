"""Writing CSV files that a spreadsheet opens unchanged."""

import codecs
import os
import re
import shutil
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from rsjax.io.files import replacing, writing

LONG_NUMBER = 10**11  # From here on a spreadsheet shows, and saves again, a whole number in E notation.
_NOISE = 1e-14  # The relative error that some dozens of operations in float64 can leave.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CONVERTED = re.compile(rf"[\W\d].*|true|false|nan?|null|none|inf|({_MONTHS})[a-z]*\W*\d[\W\d]*", re.I | re.S)


def write_csv(
    path: str | os.PathLike[str], frames: pd.DataFrame | Iterable[pd.DataFrame], *, overwrite: bool = False
) -> None:
    """Write a frame, or a stream of frames under one header, atomically, with text kept as text.

    Numbers are `shortened`, so that 0.79 is not written as 0.7899999999999999.
    """
    plain = True
    with writing(path, overwrite) as target, replacing(target) as scratch:
        with scratch.open("wb") as file:
            for index, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
                guarded = {name: _guard(column) for name, column in frame.items() if column.dtype.kind == "O"}
                short = {name: shortened(column.to_numpy()) for name, column in frame.items() if column.dtype == float}
                header = index == 0 and _guard(pd.Series(frame.columns)).tolist()
                text = frame.assign(**guarded, **short).to_csv(index=False, header=header, lineterminator="\r\n")
                plain = plain and text.isascii()
                file.write(text.encode())
        if not plain:  # Excel reads UTF-8 only after a byte-order mark.
            with replacing(scratch) as marked, marked.open("wb") as file, scratch.open("rb") as body:
                file.write(codecs.BOM_UTF8)
                shutil.copyfileobj(body, file)


def shortened(values: np.ndarray) -> np.ndarray:
    """The values, each replaced by a decimal of at most 12 digits if it is only rounding errors away from one.

    >>> shortened(np.array([0.7899999999999999, 1 / 3, 1 - 1e-13])).tolist()
    [0.79, 0.3333333333333333, 0.9999999999999]
    """
    found = np.array(values, float)
    with np.errstate(all="ignore"):  # Zero, NaN and the infinities give NaN here, and so stay.
        digits = found * 10 ** (11 - np.floor(np.log10(abs(found))))
        near = (abs(digits - np.rint(digits)) <= _NOISE * abs(digits)) & (abs(found) < LONG_NUMBER)
    distinct, inverse = np.unique(found[near], return_inverse=True)
    found[near] = np.array([float(f"{value:.12g}") for value in distinct])[inverse]
    return found


def _guard(column: pd.Series) -> pd.Series:
    """The column, with an apostrophe before each value that a spreadsheet would run or convert."""

    def guard(value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= LONG_NUMBER:
            return f"'{value}"
        return f"'{value}" if isinstance(value, str) and _CONVERTED.fullmatch(value) else value

    codes, values = pd.factorize(column)
    guarded = np.fromiter([*map(guard, values), None], object)  # A missing value has the code -1.
    return pd.Series(guarded[codes], column.index, dtype=object)
