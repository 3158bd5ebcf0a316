"""A policy as a table that a person can read: the user's ids and units, and only the rows that can be reached."""

import codecs
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from rsjax.bellman.evaluation import as_planned
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.numerics import float64_on_host
from rsjax.core.steps import host_row
from rsjax.io.archive import replacing
from rsjax.io.policies import setting_of, writable
from rsjax.mdp import MDP, Policy, TablePolicy
from rsjax.mdp.policy import column_of
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.mdp.tabulate import tabulate

MOST_ROWS = 1_000_000
"""About what a spreadsheet can hold."""

_FLOOR = 1e-150  # Visit probabilities are kept above this, so that underflow never hides a row that can be reached.
_LONG_NUMBER = 10**11  # From here on a spreadsheet shows, and saves again, a whole number in E notation.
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
    mdp = as_planned(mdp, policy)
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
    low, high = (tidy(lattice.step * (np.take(lattice.base, step) + level)) for level in (first, last))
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


def write_csv(
    path: str | os.PathLike[str], frames: pd.DataFrame | Iterable[pd.DataFrame], *, overwrite: bool = False
) -> None:
    """Write a frame, or a stream of frames under one header, atomically and with text kept as text."""
    path, plain = writable(path, overwrite), True
    try:
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                for index, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
                    guarded = {name: _guard(column) for name, column in frame.items() if column.dtype.kind == "O"}
                    text = frame.assign(**guarded).to_csv(index=False, header=index == 0, lineterminator="\r\n")
                    plain = plain and text.isascii()
                    file.write(text.encode())
            if not plain:  # Excel reads UTF-8 only after a byte-order mark.
                with replacing(scratch) as marked, marked.open("wb") as file, scratch.open("rb") as body:
                    file.write(codecs.BOM_UTF8)
                    shutil.copyfileobj(body, file)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def tidy(values: np.ndarray) -> np.ndarray:
    """Multiples of a lattice's step, without the noise of the multiplication.

    >>> tidy(0.1 * np.array([3])).item()
    0.3
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([float(f"{value:.15g}") for value in distinct])[inverse]


def _guard(column: pd.Series) -> pd.Series:
    """The column, with an apostrophe before each value that a spreadsheet would run or convert."""

    def guard(value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= _LONG_NUMBER:
            return f"'{value}"
        return f"'{value}" if isinstance(value, str) and _CONVERTED.fullmatch(value) else value

    codes, values = pd.factorize(column)
    guarded = np.fromiter([*map(guard, values), None], object)  # A missing value has the code -1.
    return pd.Series(guarded[codes], column.index, dtype=object)


def _column(ids: tuple[Any, ...], indices: np.ndarray) -> pd.Series:
    """The ids at `indices`. A mixture of types is kept as it is."""
    short = all(isinstance(item, int) and abs(item) < _LONG_NUMBER for item in ids)
    return pd.Series([ids[index] for index in indices], dtype=np.int64 if short else object)


def _walk(mdp: MDP, table: TablePolicy) -> Iterator[tuple[Any, ...]]:
    """Each (step, state, first level, last level, action, its probability, the row's probability) that is reached."""
    rules = (rule for block in table.blocks for rule in np.asarray(block))
    markov = table.is_markov
    occupancy = np.asarray(mdp.start, np.float64)[:, None]
    for step, rule in enumerate(rules):
        next_state, probability, shift, allowed = (
            host_row(array, step) for array in (mdp.next_state, mdp.probability, mdp.shift, mdp.allowed)
        )
        moved = np.zeros((mdp.num_states, 1 if markov else mdp.lattice.levels[step + 1]))
        for state in np.flatnonzero(occupancy.any(1) & ~np.asarray(mdp.terminal)):
            levels = np.flatnonzero(occupancy[state])
            choices = rule[state, column_of(levels, int(table.offset[step]), rule.shape[1])]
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
