"""A policy as a table that a person can read: the user's ids and units, and only the rows that can be reached."""

import csv
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rsjax.bellman.evaluation import tabulate
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.numerics import float64_on_host
from rsjax.io.archive import replacing
from rsjax.io.policies import setting_of, writable
from rsjax.mdp import MDP, Policy, TablePolicy
from rsjax.mdp.problem import ProblemLike, as_mdp

MOST_ROWS = 1_000_000
"""About what a spreadsheet can hold."""

_FLOOR = 1e-150  # Visit probabilities are kept above this, so that underflow never hides a row that can be reached.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CONVERTED = re.compile(rf"[\W\d].*|true|false|nan?|null|none|inf|({_MONTHS})[a-z]*\W*\d[\W\d]*", re.I | re.S)


def policy_table(problem: ProblemLike, policy: Policy) -> pd.DataFrame:
    """What `policy` does wherever it can get to, one row for each run of the reward so far with one action.

    The columns are `step` (from 0), `state`, `reward_so_far_from` and `reward_so_far_to` (inclusive; `cost_so_far_...`
    in a cost problem; absent for a Markov policy), `action`, `action_probability` (only if it randomises) and
    `visit_probability`, the chance that an episode uses the row. The reward so far is discounted and on the lattice.
    Terminal states have no rows.

    >>> from rsjax import envs, solve
    >>> mdp = envs.history_matters()
    >>> policy_table(mdp, solve(mdp, "cvar:0.1").policy)[["state", "reward_so_far_to", "action"]]
        state  reward_so_far_to  action
    0   start               0.0    hold
    1  choice           -5000.0  gamble
    2  choice            5000.0    hold
    """
    mdp = as_mdp(problem)
    setting_of(mdp, policy)
    planned_on = policy.lattice if isinstance(policy, TablePolicy) else None
    if planned_on is not None and planned_on.step != mdp.lattice.step and not planned_on.exact:
        mdp = mdp.with_resolution(planned_on.step)
    table = float64_on_host(tabulate)(mdp, policy)
    rows = []
    for row in _walk(mdp, table):
        rows.append(row)
        if len(rows) > MOST_ROWS:
            raise TooLargeError(
                f"the policy's table passes {MOST_ROWS:,} rows at step {row[0]}, which is the limit. Use a coarser "
                f"resolution than {mdp.lattice.step:g}, or a shorter horizon."
            )
    values = np.array(rows, np.float64).reshape(-1, 7).T
    step, state, first, last, action = values[:5].astype(np.int64)
    labels, lattice = mdp.labels, mdp.lattice
    digits = 9 - math.floor(math.log10(lattice.step))
    low, high = (np.round(lattice.step * (np.take(lattice.base, step) + level), digits) for level in (first, last))
    if labels.sense == "cost":
        low, high = 0.0 - high, 0.0 - low
    so_far = {f"{labels.sense}_so_far_from": low, f"{labels.sense}_so_far_to": high}
    frame = pd.DataFrame(
        {
            "step": step,
            "state": _column(labels.states, state),
            **({} if table.is_markov else so_far),
            "action": _column(labels.actions, action),
            **({"action_probability": values[5]} if (values[5] < 1).any() else {}),
            "visit_probability": values[6],
        }
    )
    return frame.iloc[np.lexsort((action, low, state, step))].reset_index(drop=True)


def export_policy(
    path: str | os.PathLike[str], policy: Policy, problem: ProblemLike, *, overwrite: bool = False
) -> None:
    """Write `policy_table` as a CSV file for a spreadsheet.

    An id that a spreadsheet would run or convert, such as =A1, 007 or 1/2, is written after an apostrophe.
    """
    write_csv(path, policy_table(problem, policy), overwrite=overwrite)


def write_csv(path: str | os.PathLike[str], frame: pd.DataFrame, *, overwrite: bool = False) -> None:
    """Write a frame atomically, with its text kept as text."""
    rows = [list(frame.columns), *([_cell(value) for value in row] for row in frame.itertuples(index=False))]
    plain = all(cell.isascii() for row in rows for cell in row if isinstance(cell, str))
    path = writable(path, overwrite)
    try:  # Excel reads UTF-8 only after a byte-order mark.
        with (
            replacing(path) as scratch,
            scratch.open("w", newline="", encoding="utf-8" if plain else "utf-8-sig") as out,
        ):
            csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, float):
        return "" if value is None or math.isnan(value) else float(f"{value:.15g}")
    if isinstance(value, int) and abs(value) < 10**11:  # Longer ones are shown, and saved again, in E notation.
        return value
    return f"'{value}" if _CONVERTED.fullmatch(str(value)) else str(value)


def _column(ids: tuple[Any, ...], indices: np.ndarray) -> pd.Series:
    """The ids at `indices`. A mixture of types is kept as it is."""
    return pd.Series([ids[index] for index in indices], dtype=None if len(set(map(type, ids))) == 1 else object)


def _walk(mdp: MDP, table: TablePolicy) -> Iterator[tuple[Any, ...]]:
    """Each (step, state, first level, last level, action, its probability, the row's probability) that is reached."""
    rules = (rule for block in table.blocks for rule in np.asarray(block))
    markov = table.is_markov
    occupancy = np.asarray(mdp.start, np.float64)[:, None]
    for step, rule in enumerate(rules):
        next_state, probability, shift, allowed = (
            np.asarray(array[step if len(array) > 1 else 0])
            for array in (mdp.next_state, mdp.probability, mdp.shift, mdp.allowed)
        )
        moved = np.zeros((mdp.num_states, 1 if markov else mdp.lattice.levels[step + 1]))
        for state in np.flatnonzero(occupancy.any(1) & ~np.asarray(mdp.terminal)):
            levels = np.flatnonzero(occupancy[state])
            choices = rule[state, np.clip(levels + int(table.offset[step]), 0, rule.shape[1] - 1)]
            changes = np.flatnonzero((choices[1:] != choices[:-1]).any(tuple(range(1, choices.ndim)))) + 1
            for begin, end in zip([0, *changes], [*changes, len(levels)], strict=True):
                first, last, choice = levels[begin], levels[end - 1], choices[begin]
                visits = occupancy[state, first : last + 1]
                visits = np.maximum(visits, _FLOOR * (visits > 0))
                for action, chance in (
                    [(a, choice[a]) for a in np.flatnonzero(choice)] if choice.ndim else [(choice, 1)]
                ):
                    if not allowed[state, action]:
                        raise InputError(
                            f"at step {step} the policy takes action {mdp.labels.actions[action]!r} in state "
                            f"{mdp.labels.states[state]!r}, which does not have it; choose among mdp.allowed."
                        )
                    yield step, state, first, last, action, chance, chance * visits.sum()
                    for outcome in np.flatnonzero(probability[state, action]):
                        where = state, action, outcome
                        to = 0 if markov else first + shift[where]
                        moved[next_state[where], to : to + len(visits)] += chance * probability[where] * visits
        occupancy = moved
