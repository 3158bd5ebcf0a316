"""The rows of `policy_table` for the policies that need no lattice. States and actions are indices."""

from typing import Any

import numpy as np

from rsjax.bellman.endless.structure import reachable
from rsjax.core import InputError, TooLargeError
from rsjax.core.numerics import at_step_on_host, to_host
from rsjax.mdp import MDP, BudgetPolicy, EndlessPolicy
from rsjax.operators.forward.particles import Push

Columns = dict[str, Any]


def unrounded_rows(mdp: MDP, policy: Any, most: int) -> Columns:
    """The columns of the table, in the problem's units. More than `most` rows are refused."""
    mdp, policy = to_host((mdp, policy))
    if not isinstance(policy, BudgetPolicy | EndlessPolicy):
        raise InputError(f"with no horizon a {type(policy).__name__} has no table; give a horizon.")
    if isinstance(policy, EndlessPolicy):
        columns = _rules(mdp, policy)
    else:
        columns = _budgets(mdp, policy) if mdp.endless else _by_step(mdp, policy, most)
    _check_rows(len(columns["state"]), most)
    return columns


def _check_rows(count: int, most: int) -> None:
    if count > most:
        raise TooLargeError(f"the policy's table passes {most:,} rows, which is the limit. Use a shorter horizon.")


def _range(mdp: MDP, name: str, low: np.ndarray, high: np.ndarray) -> Columns:
    low, high = (0.0 - high, 0.0 - low) if mdp.labels.sense == "cost" else (low, high)
    return {f"{name}_from": low, f"{name}_to": high}


def _rules(mdp: MDP, policy: EndlessPolicy) -> Columns:
    chances = policy.rules if policy.randomised else policy.rules[..., None] == np.arange(mdp.num_actions)
    live = reachable(mdp, (chances > 0).any(0)) & ~mdp.terminal
    step, state, action = np.nonzero(chances * live[:, None])
    columns = {"step": step} if len(chances) > 1 else {}
    columns |= {"state": state, "action": action}
    return columns | ({"action_probability": chances[step, state, action]} if policy.randomised else {})


def _budgets(mdp: MDP, policy: BudgetPolicy) -> Columns:
    (state, *budgets), used = policy._budgets(0), np.zeros(mdp.allowed.shape[1:], bool)
    used[state, policy.action] = True
    live = (reachable(mdp, used) & ~mdp.terminal)[state]
    first = np.full(len(state), policy.threshold if mdp.labels.sense == "reward" else -policy.threshold)
    columns = {"state": state, **_range(mdp, "budget", *budgets), "action": policy.action}
    return {name: values[live] for name, values in (columns | {"first_budget": first}).items()}


def _by_step(mdp: MDP, policy: BudgetPolicy, most: int) -> Columns:
    """Each run that lies between the least and the greatest reward so far with which its state can be reached."""
    least, greatest = np.where(mdp.start > 0, 0, np.inf), np.where(mdp.start > 0, 0, -np.inf)
    steps, rows = [], 0
    for step in range(mdp.horizon):
        runs, (state, begins, ends), worth = policy._runs_at(step), policy._budgets(step), mdp.discount**step
        unit = max(policy.discount**step, 1e-300)
        low = np.maximum(policy.threshold - unit * ends, least[state])
        high = np.minimum(policy.threshold - unit * begins, greatest[state])
        live = np.flatnonzero((low <= high) & ~mdp.terminal[state])
        state, action, low, high = state[live], policy.action[runs][live], low[live], high[live]
        _check_rows(rows := rows + len(live), most)
        steps.append((np.full(len(live), step), state, low, high, action, runs.start + live))
        tables = (mdp.next_state, mdp.reward, mdp.probability)
        to, paid, chance = (at_step_on_host(table, step)[state, action] for table in tables)
        least, greatest = np.full(mdp.num_states, np.inf), np.full(mdp.num_states, -np.inf)
        np.minimum.at(least, to[chance > 0], (low[:, None] + worth * paid)[chance > 0])
        np.maximum.at(greatest, to[chance > 0], (high[:, None] + worth * paid)[chance > 0])
    visits, push = np.zeros(len(policy.action)), Push(mdp, policy, effort=0.2)
    for step in push:
        np.add.at(visits, policy._run_of(step, push.points.state, push.points.so_far), push.points.mass)
    index, state, low, high, action, run = map(np.concatenate, zip(*steps, strict=True))
    so_far = _range(mdp, f"{mdp.labels.sense}_so_far", low, high)
    return {"step": index, "state": state, **so_far, "action": action, "visit_probability": visits[run]}
