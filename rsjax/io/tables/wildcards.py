"""Rows with * for every state or action, written out."""

import numpy as np
import pandas as pd

from rsjax.core import InputError, check_memory
from rsjax.io.tables.cells import EVERY, describe, group_rows, read_flags, read_ids, read_numbers, to_id
from rsjax.io.tables.probabilities import KEYS
from rsjax.io.tables.sheet import Sheet, warn
from rsjax.mdp import Id
from rsjax.mdp.inputs import forbidden_outcomes

_BYTES_PER_ROW = 500

_Coded = dict[str, tuple[tuple[Id, ...], np.ndarray]]
"""For each column of ids, the ids that * stands for, and each row's index among them, which is -1 for *."""


def expand_wildcards(
    sheet: Sheet, probability: np.ndarray, infinite: np.ndarray
) -> tuple[Sheet, np.ndarray, np.ndarray]:
    """The table, its probabilities and its `infinite` rows, with a row for each case that a * stands for.

    Rows with fewer stars come first. A more general row is used only for a next state that they do not list, and
    only where their probabilities fall short of 1.
    """
    if not any((sheet.cells[role] == EVERY).any() for role in (*KEYS, "next_state") if role in sheet.cells):
        return sheet, probability, infinite
    written = group_rows(sheet, *KEYS)
    forbids = forbidden_outcomes(written, probability, infinite)
    share = np.where(forbids, 0, probability)
    share = share / 100 if share.max() > 1.5 else share
    coded = _code(sheet, share, forbids, wild_states=not _names_a_state(sheet, written, share))
    stars = {role: index < 0 for role, (_, index) in coded.items()}
    row, indices = _multiply(sheet, coded)

    keys = [role for role in KEYS if role in coded]
    case = pd.DataFrame({role: indices[role] for role in keys}).groupby(keys).ngroup().to_numpy()
    rank = 2 * sum(stars[role] for role in keys) + stars["next_state"]
    pattern = np.sum([stars[role] << bit for bit, role in enumerate(keys)], axis=0)
    rows = pd.DataFrame({"row": row, "case": case, "to": indices["next_state"]})
    whole = sheet.select(row).replace(**_write_ids(sheet, coded, row, indices))
    kept = _most_specific(whole, rows.assign(rank=rank[row], pattern=pattern[row], share=share[row]), forbids[row])

    _warn_of_surprises(sheet, coded, share, np.isin(written, written[row[kept]]))
    return whole.select(kept), probability[row[kept]], infinite[row[kept]]


def _names_a_state(sheet: Sheet, written: np.ndarray, share: np.ndarray) -> bool:
    """Whether * is a state's name: a named state leads to it by probabilities that sum to 1 as they stand."""
    enters = (sheet.cells["next_state"] == EVERY) & (sheet.cells["state"] != EVERY) & (share > 0)
    if named := bool(enters.any() and np.allclose(np.bincount(written, share)[written[enters]], 1)):
        warn(f"{sheet.place(enters.argmax())}: * was taken as the name of a state, since the probabilities sum to 1.")
    return named


def _code(sheet: Sheet, share: np.ndarray, forbids: np.ndarray, *, wild_states: bool) -> _Coded:
    """The columns of ids as indices. The next state of a row that cannot occur is not thereby a state."""
    targets = sheet.cells["next_state"]
    possible = sheet.replace(next_state=np.where(share != 0, targets, sheet.cells["state"]))
    states, (state, next_state) = read_ids(possible, "state", "next_state", wildcards=wild_states)
    known = {item: index for index, item in enumerate(states)} | ({EVERY: -1} if wild_states else {})
    next_state[share == 0] = [known.get(to_id(cell), len(states)) for cell in targets[share == 0]]
    next_state[forbids] = len(states)
    coded = {"state": (states, state), "next_state": (states, next_state)}
    for role in sheet.cells.keys() & {"action", "step", "model"}:
        ids, (index,) = read_ids(sheet, role, wildcards=True)
        coded[role] = ids, index
    return {role: (ids, index) if ids else ((EVERY,), index * 0) for role, (ids, index) in coded.items()}


def _multiply(sheet: Sheet, coded: _Coded) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For each row that is written out, the row that it comes from, and its index in each column of ids."""
    sizes = {role: np.where(index < 0, len(ids), 1) for role, (ids, index) in coded.items()}
    counts = np.prod(list(sizes.values()), axis=0, dtype=float)
    what = f"{sheet.place(counts.argmax())}: the {counts.sum():,.0f} rows that the table's stars stand for"
    check_memory(what, _BYTES_PER_ROW * counts.sum(), "List only the outcomes that can occur, with fewer stars.")
    counts = counts.astype(np.int64)
    row = np.repeat(np.arange(len(counts)), counts)
    copy, indices = np.arange(len(row)) - (counts.cumsum() - counts)[row], {}
    for role in sorted(coded):
        copy, digit = np.divmod(copy, sizes[role][row])
        indices[role] = np.maximum(coded[role][1], 0)[row] + digit
    return row, indices


def _write_ids(sheet: Sheet, coded: _Coded, row: np.ndarray, indices: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        role: np.where(index[row] < 0, np.array([*ids, EVERY], object)[indices[role]], sheet.cells[role][row])
        for role, (ids, index) in coded.items()
    }


def _most_specific(sheet: Sheet, rows: pd.DataFrame, forbids: np.ndarray) -> np.ndarray:
    """Which of the written-out rows hold. A `case` is a state and action, and a lower `rank` is more specific."""
    case, to = rows["case"].to_numpy(), rows["to"].to_numpy()
    entry, share = case * (to.max() + 1) + to, np.where(forbids, np.inf, rows["share"])
    kept, listed, total = np.zeros(len(rows), bool), np.zeros(case.max() + 1, bool), np.zeros(case.max() + 1)
    for _, layer in rows.groupby("rank"):
        layer = layer[(total[layer["case"]] < 1 - 1e-9) & ~np.isin(entry[layer.index], entry[kept])]
        first = layer.groupby("case")["pattern"].transform("min") == layer["pattern"]
        offered = layer.index[first].to_numpy()
        added = np.bincount(case[offered], share[offered], len(total))
        takes = ~listed | (np.abs(total + added - 1) < np.abs(total - 1))
        _refuse_ties(sheet, layer[layer["case"].isin(layer["case"][~first]) & takes[layer["case"]]], forbids)
        kept[offered[takes[case[offered]]]] = True
        total, listed[case[offered]] = total + np.where(takes, added, 0), True
    return kept


def _refuse_ties(sheet: Sheet, tied: pd.DataFrame, forbids: np.ndarray) -> None:
    """Require rows that are equally specific, with their stars in different columns, to give the same outcomes."""
    tied = tied[(tied["share"] != 0) | forbids[tied.index]].assign(amount=np.inf, ends=False)
    paying = tied.index[~forbids[tied.index]]
    cells = sheet.select(paying.to_numpy())
    tied.loc[paying, "amount"] = read_numbers(cells, sheet.sense)
    if "terminated" in sheet.cells:
        tied.loc[paying, "ends"] = read_flags(cells, "terminated")
    outcome = ["case", "to", "amount", "ends"]
    laws = tied.groupby([*outcome, "pattern"])["share"].sum().round(9).unstack(fill_value=-1)
    present = (laws >= 0).groupby("case").transform("any")
    if (differs := laws.where(present).nunique(axis=1) > 1).any():
        rivals = tied.index[tied["case"] == differs.idxmax()[0]]
        raise InputError(
            f"{sheet.place(*rivals)}: these rows are equally specific, and give different outcomes for "
            f"{describe(sheet, rivals[0], *KEYS)}. Add rows for that case, without *."
        )


def _warn_of_surprises(sheet: Sheet, coded: _Coded, share: np.ndarray, used: np.ndarray) -> None:
    """Name a * that may have been meant as a name, and a state that may have been meant to be terminal."""
    (states, state), next_state = coded["state"], coded["next_state"][1]
    if "action" in coded and (starred := coded["action"][1] < 0).any() and not (used & starred).any():
        warn(
            f"{sheet.place(starred.argmax())}: the action * stands for every action, and more specific rows replace "
            "it everywhere. If it is one action's name, rename it."
        )
    goes_on = (share > 0) & ~(read_flags(sheet, "terminated") if "terminated" in sheet.cells else np.zeros(1, bool))
    general = (state < 0) & (share > 0)
    if general.any() and (state >= 0).any():
        for index in np.setdiff1d(next_state[goes_on & (state >= 0)], [-1, *state, *next_state[general]])[:1]:
            warn(
                f"{sheet.place(general.argmax())}: * includes state {states[index]!r}, which has no rows of its own, "
                "so it is not terminal. If episodes end there, mark the rows that enter it in a terminated column."
            )
