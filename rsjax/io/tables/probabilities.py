"""The law of each state and action of a table: whether the action exists, and whether its rows sum to 1."""

from typing import Any

import numpy as np

from rsjax.core import InputError
from rsjax.io.tables.cells import describe, group_rows
from rsjax.io.tables.sheet import Sheet, warn
from rsjax.mdp.changes import PROBABILITY_TOLERANCE
from rsjax.mdp.inputs import FORBIDDEN, forbidden_outcomes

KEYS = ("state", "action", "step", "model")  # The rows that agree in these columns are the outcomes of one law.
_MOST_ROUNDING, _QUIET_ROUNDING = 0.025, 0.002


def drop_forbidden(sheet: Sheet, probability: np.ndarray, infinite: np.ndarray) -> tuple[Sheet, np.ndarray]:
    """The table and its probabilities without the actions that an `infinite` row forbids."""
    if not infinite.any():
        return sheet, probability
    exists = ~forbidden_outcomes(group_rows(sheet, *KEYS), probability, infinite)
    place = group_rows(sheet, "state", "step", "model")
    if (stuck := ~np.isin(place, place[exists])).any():
        row = stuck.argmax()
        raise InputError(
            f"{sheet.place(*np.flatnonzero(place == place[row]))}: {describe(sheet, row, 'state', 'step', 'model')} is "
            f"left with no action, since none has a finite {sheet.sense}. Give it one, or delete its rows if episodes "
            "end there."
        )
    return sheet.select(exists), probability[exists]


def normalise(sheet: Sheet, probability: np.ndarray) -> np.ndarray:
    """The probabilities, scaled where rounding to the digits shown explains a sum that is not 1."""
    if (probability < 0).any():
        row = (probability < 0).argmax()
        raise sheet.error(row, f"probability is {probability[row]:g}; it must be at least 0.")
    group = group_rows(sheet, *KEYS)
    percent = probability.max() > 1 and abs(np.median(np.bincount(group, probability)) - 100) < 10
    probability = probability / 100 if percent else probability
    sums = np.bincount(group, probability)

    last_digit = np.full(len(sums), 0.01)
    for digits in range(2, 6):
        finer = np.abs(probability - np.round(probability, digits)) > 1e-12
        last_digit[group[finer]] = 10.0 ** -(digits + 1)
    rounding = np.minimum(np.bincount(group, probability > 0) * last_digit / 2 - 1e-9, _MOST_ROUNDING)
    off = np.abs(sums - 1)

    def report(row: Any) -> str:
        total = f"{100 * sums[group[row]]:.6g}%" if percent else f"{sums[group[row]]:.6g}"
        place = sheet.place(*np.flatnonzero(group == group[row]))
        return f"{place}: the probabilities of {describe(sheet, row, *KEYS)} sum to {total}"

    if (wrong := (off > np.maximum(rounding, PROBABILITY_TOLERANCE * (1 + 1e-6)))[group]).any():
        row = wrong.argmax()
        fix, lines = f"correct them so that they sum to {'100%' if percent else '1'}.", sheet.lines[group == group[row]]
        if sums[group[row]] == 0:
            fix = f"delete the rows, or write the {sheet.sense} {FORBIDDEN[sheet.sense]}, if there is no such action."
        elif sheet.unit == "line" and len(set(lines)) < len(lines):
            fix += " A next_state of * gives its probability to each state."
        elif sums[group[row]] > 1.5 and sheet.ignored:
            roles = "action, " * ("action" not in sheet.cells) + "step or idoutcome"
            fix += f" If the column {sheet.ignored[0]!r} tells these rows apart, rename it {roles}."
        elif sums[group[row]] > 1.5:
            fix += " Rows that are listed twice add up." if "action" in sheet.cells else " Is the action column absent?"
        elif (rest := (np.abs(sums[group] + sums[group[row]] - 1) < 1e-6) & (group != group[row])).any():
            other = f"{describe(sheet, rest.argmax(), *KEYS)} ({sheet.unit} {sheet.lines[rest.argmax()]})"
            fix += f" The rest is listed under {other}: is an id mistyped?"
        raise InputError(f"{report(row)}; {fix}")
    if off.max() > _QUIET_ROUNDING:
        warn(f"{report(off[group].argmax())}. This was taken as rounding, and every such set was scaled to sum to 1.")
    return probability / sums[group]
