"""A policy as a table that a person can read: the user's ids and units, and only the rows that can be reached."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rsjax.bellman.evaluation import as_planned
from rsjax.core import Array, TooLargeError
from rsjax.core.numerics import to_host
from rsjax.io.policy.file import context_of
from rsjax.io.policy.unrounded import unrounded_rows
from rsjax.io.tables.writing import LONG_NUMBER, write_csv
from rsjax.mdp import (
    MDP,
    BudgetPolicy,
    EndlessPolicy,
    GridPolicy,
    Policy,
    ProblemLike,
    TablePolicy,
    as_mdp,
    column_of,
    step_tables,
)
from rsjax.mdp.policies.validity import check_policy
from rsjax.operators.forward.host import push_one_step

MOST_ROWS = 1_000_000  # About what a spreadsheet can hold.

_FLOOR = 1e-150  # Visit probabilities are kept above this, so that underflow never hides a row that can be reached.


def policy_table(problem: ProblemLike, policy: Policy) -> pd.DataFrame:
    """What `policy` does wherever it can get to, one row for each run of the reward so far with one action.

    The columns are `step` (from 0), `state`, `reward_so_far_from` and `reward_so_far_to` (inclusive; `cost_so_far_...`
    in a cost problem; absent for a Markov policy), `action`, `action_probability` (only if it randomises) and
    `visit_probability`, the chance that an episode uses the row. The reward so far is discounted and on the lattice.
    Terminal states have no rows.

    For a `BudgetPolicy` or a `GridPolicy` the reward so far is the true one. With no horizon a row serves every step,
    so there is no `step` and no `visit_probability`. The ranges are then `budget_from` and `budget_to`, of a budget
    that begins at `first_budget` and becomes (budget − reward or cost) / discount after each step. A Markov policy that
    changes before it settles keeps its `step`, and its last step serves for ever.

    >>> from rsjax import envs, solve
    >>> mdp = envs.history_matters()
    >>> policy_table(mdp, solve(mdp, "cvar:0.1").policy)[["state", "reward_so_far_to", "action"]]
        state  reward_so_far_to  action
    0   start               0.0    hold
    1  choice           -5000.0  gamble
    2  choice            5000.0    hold
    """
    mdp = as_mdp(problem)
    context_of(mdp, policy)
    if isinstance(policy, GridPolicy) and not policy.randomised:
        policy = to_host(policy)._in_runs()
    if mdp.endless or isinstance(policy, BudgetPolicy | EndlessPolicy):
        return _frame(mdp, unrounded_rows(mdp, policy, MOST_ROWS))
    mdp = as_planned(mdp, policy)
    table = check_policy(mdp, policy)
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
    columns = {
        "step": step,
        "state": state,
        **({} if table.is_markov else so_far),
        "action": action,
        **({"action_probability": values[5]} if (values[5] < 1).any() else {}),
        "visit_probability": values[6],
    }
    return _frame(mdp, columns)


def _frame(mdp: MDP, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """The rows in order, with the user's ids."""
    keys = [values for name, values in columns.items() if name in ("step", "state", "action") or name.endswith("_from")]
    ids = {name: _column(getattr(mdp.labels, f"{name}s"), columns[name]) for name in ("state", "action")}
    return pd.DataFrame(columns | ids).iloc[np.lexsort(keys[::-1])].reset_index(drop=True)


def export_policy(
    path: str | os.PathLike[str], policy: Policy, problem: ProblemLike, *, overwrite: bool = False
) -> None:
    """Write `policy_table` as a CSV file for a spreadsheet.

    An id that a spreadsheet would run or convert, such as =A1, 007 or 1/2, is written after an apostrophe.
    """
    write_csv(path, policy_table(problem, policy), overwrite=overwrite)


def tidy(values: Array) -> np.ndarray:
    """Multiples of a lattice's step, without the noise of the multiplication.

    >>> tidy(0.1 * np.array([3])).item()
    0.3
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([float(f"{value:.15g}") for value in distinct])[inverse]


def _column(ids: tuple[Any, ...], indices: np.ndarray) -> pd.Series:
    """The ids at `indices`. A mixture of types is kept as it is."""
    short = all(isinstance(item, int) and abs(item) < LONG_NUMBER for item in ids)
    return pd.Series([ids[index] for index in indices], dtype=np.int64 if short else object)


def _walk(mdp: MDP, table: TablePolicy) -> Iterator[tuple[Any, ...]]:
    """Each (step, state, first level, last level, action, its probability, the row's probability) that is reached."""
    mdp = mdp.replace(shift=0 * mdp.shift) if table.is_markov else mdp  # Then one level stands for all.
    occupancy, bottom = np.asarray(mdp.start, np.float64)[:, None], 0
    for step, rule in enumerate(step_tables(table)):
        occupancy = np.maximum(occupancy, _FLOOR * (occupancy > 0)) * ~np.asarray(mdp.terminal)[:, None]
        offset = bottom + int(table.offset[step])
        for state in np.flatnonzero(occupancy.any(1)):
            levels = np.flatnonzero(occupancy[state])
            choices = rule[state, column_of(levels, offset, rule.shape[1])]
            changes = np.flatnonzero((choices[1:] != choices[:-1]).any(tuple(range(1, choices.ndim)))) + 1
            for begin, end in itertools.pairwise([0, *changes, len(levels)]):
                first, last, choice = levels[begin], levels[end - 1], choices[begin]
                for action in np.flatnonzero(choice) if choice.ndim else [choice]:
                    chance, visits = choice[action] if choice.ndim else 1, occupancy[state, first : last + 1].sum()
                    yield step, state, bottom + first, bottom + last, action, chance, chance * visits
        occupancy, moved, _ = push_one_step(mdp, step, rule, offset, occupancy)
        bottom += moved
