"""The column of a transition table that says what each state pays at the horizon."""

import numpy as np

from rsjax.io.tables.cells import EVERY, describe, read_ids, read_numbers, to_id
from rsjax.io.tables.sheet import Sheet
from rsjax.io.termination import terminal_sign
from rsjax.mdp import Id

ROLES = ("terminal_reward", "terminal_cost")


def outcome_rows(sheet: Sheet) -> Sheet:
    """The table without the rows that give only a state's terminal reward: no next state, probability or reward."""
    for role in sheet.cells.keys() & ROLES:
        blank = [_blank(sheet, column) for column in ("next_state", "probability", sheet.sense)]
        if (alone := np.all([*blank, ~_blank(sheet, role)], axis=0)).all():
            raise sheet.error(0, "no row has a next state and a probability; add the outcomes.")
        sheet = sheet.select(~alone)
    return sheet


def read_terminal_column(sheet: Sheet, states: tuple[Id, ...], models: tuple[Id, ...]) -> np.ndarray | None:
    """[models, S] in the table's own sense, or None if no row gives one. A state for which no row does pays 0."""
    if not (roles := [role for role in ROLES if role in sheet.cells and not _blank(sheet, role).all()]):
        return None
    if len(roles) > 1:
        raise sheet.error((~_blank(sheet, roles[1])).argmax(), "there is a terminal_reward column too; keep one.")
    role = roles[0]
    sheet = sheet.select(~_blank(sheet, role))
    values, state = read_numbers(sheet, role), _positions(sheet, "state", states)
    model = np.full(len(values), -1)
    if "model" in sheet.cells:
        model = _positions(
            sheet.replace(model=np.where(_blank(sheet, "model"), EVERY, sheet.cells["model"])), "model", models
        )
    _, first, group = np.unique(model * (len(states) + 1) + state, return_index=True, return_inverse=True)
    if (differs := ~np.isclose(values, values[first[group]], rtol=1e-12, atol=0)).any():
        row, other = differs.argmax(), first[group[differs.argmax()]]
        raise sheet.error(
            row,
            f"{role} of {describe(sheet, row, 'state')} is {values[row]:.12g}, and {values[other]:.12g} in "
            f"{sheet.unit} {sheet.lines[other]}. It belongs to the row's state and not to its next state: give each "
            "state one value, and leave the other cells empty.",
        )
    amounts = np.zeros((len(models), len(states)))
    for row in sorted(first, key=lambda row: (state[row] >= 0, model[row] >= 0)):  # The most specific comes last.
        amounts[*(slice(None) if index < 0 else index for index in (model[row], state[row]))] = values[row]
    return terminal_sign(role, sheet.sense) * amounts


def _blank(sheet: Sheet, role: str) -> np.ndarray:
    """Which cells are empty, or R's NA."""
    return (sheet.cells[role] == "") | (sheet.cells[role] == "NA")


def _positions(sheet: Sheet, role: str, ids: tuple[Id, ...]) -> np.ndarray:
    """The place of each row's id among `ids`, or -1 for *."""
    known: dict[Id, int] = {EVERY: -1} | {item: index for index, item in enumerate(ids)}
    found, (index,) = read_ids(sheet, role)
    places = []
    for item, row in zip(found, np.unique(index, return_index=True)[1], strict=True):
        if (place := known.get(to_id(sheet.cells[role][row]), known.get(item))) is None:
            raise sheet.error(row, f"{role} {item!r} is in no outcome that can occur; correct it, or delete the row.")
        places.append(place)
    return np.array(places)[index]
