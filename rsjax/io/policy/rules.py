"""Users' own Markov policies, in their own ids."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsjax.core import InputError, check_memory, check_number, unknown
from rsjax.core.numerics import at_step_on_host
from rsjax.io.files import read_bytes
from rsjax.io.tables.cells import read_numbers, to_id
from rsjax.io.tables.sheet import Columns, Sheet, parse_frame, parse_text
from rsjax.io.tables.transitions import COLUMNS as TRANSITION_COLUMNS
from rsjax.io.tables.transitions import read_steps
from rsjax.mdp import MDP, EndlessPolicy, Id, ProblemLike, TablePolicy, as_mdp
from rsjax.mdp.inputs import probability_array

COLUMNS = Columns(
    {
        **{role: TRANSITION_COLUMNS.names[role] for role in ("state", "step", "next_state")},
        "action": [*TRANSITION_COLUMNS.names["action"], "policy"],
        "probability": [*TRANSITION_COLUMNS.names["probability"], "actionprobability"],
        "so_far": ["rewardsofarfrom", "costsofarfrom"],
        "so_far_to": ["rewardsofarto", "costsofarto"],
        "budget": ["budgetfrom"],
        "visits": ["visitprobability"],
    },
    [["state"], ["action"]],
)
_ROUNDING = 0.0101

_Rule = tuple[str, int | None, Any, Any, float]
"""Where it was written, the step (None for every step), the state's id, the action's id and its probability."""


def markov_policy(problem: ProblemLike, rules: Any) -> TablePolicy | EndlessPolicy:
    """A policy that looks only at the state, and optionally the step, written in the problem's ids.

    A state may be left out if it has only one action, or if the policy never reaches it. With no horizon, the
    rules may not depend on the step.

    Args:
        problem: The problem whose ids the rules use.
        rules: A mapping from each state to an action, or to a mapping from actions to probabilities; a list of one
            such mapping for each step; or a table (a path or a pandas frame) with the columns state and action, and
            optionally step and probability.

    >>> from rsjax.envs import history_matters
    >>> markov_policy(history_matters(), {"choice": "gamble"})
    TablePolicy(2 steps, deterministic, Markov)
    """
    mdp = as_mdp(problem)
    needed = 32 * (1 if mdp.endless else mdp.horizon) * mdp.num_states * mdp.num_actions
    check_memory("rules for every step, state and action", needed, "Use a shorter horizon.")
    if isinstance(rules, str | os.PathLike):
        name, listed = str(rules), _from_sheet(parse_text(read_bytes(Path(rules)), str(rules), COLUMNS), mdp.horizon)
    elif isinstance(rules, pd.DataFrame):
        name, listed = "the frame", _from_sheet(parse_frame(rules, "the frame", COLUMNS), mdp.horizon)
    else:
        name, listed = "the policy", _from_mappings(rules, mdp.horizon)
    table = _tabulate(mdp, listed)
    _complete(mdp, table, name)
    deterministic = table.max(-1).min() == 1
    policy = TablePolicy.markov(table.argmax(-1) if deterministic else table, mdp.num_actions)
    return EndlessPolicy(policy.blocks[0][:, :, 0], mdp.num_actions) if mdp.endless else policy


def _from_mappings(rules: Any, horizon: int) -> Iterator[_Rule]:
    if isinstance(rules, Mapping):
        steps: Any = [(None, rules)]
    elif isinstance(rules, list | tuple) and all(isinstance(rule, Mapping) for rule in rules):
        if len(rules) != horizon:
            raise InputError(f"the policy lists {len(rules)} steps, and the horizon is {horizon}; give one for each.")
        steps = enumerate(rules)
    else:
        raise InputError(
            f"the policy is a {type(rules).__name__}; give a mapping from states to actions, a list of them, or a "
            "table. For an array of action indices use TablePolicy.markov."
        )
    for step, rule in steps:
        for state, choice in rule.items():
            for action, probability in (choice if isinstance(choice, Mapping) else {choice: 1.0}).items():
                yield "the policy", step, state, action, probability


def _from_sheet(sheet: Sheet, horizon: int) -> Iterator[_Rule]:
    cells, count = sheet.cells, len(sheet.lines)
    if "next_state" in cells:
        raise InputError(f"{sheet.name} has a next-state column, so it is a problem and not a policy.")
    steps: list[Any] = read_steps(sheet, gaps=True).tolist() if "step" in cells else [None] * count
    if "step" in cells and max(steps) >= horizon:
        row = steps.index(max(steps))
        raise sheet.error(row, f"step is {cells['step'][row]}, and the horizon is only {horizon}; use one horizon.")
    if "budget" in cells:
        raise InputError(f"{sheet.name} holds a policy that acts on a budget, so it is not Markov; use its .npz file.")
    if "so_far" in cells:
        seen: dict[Any, Any] = {}
        for row, (step, state, so_far) in enumerate(zip(steps, cells["state"], cells["so_far"], strict=True)):
            if seen.setdefault((step, state), so_far) != so_far:
                raise sheet.error(row, "this policy acts on the reward so far, so it is not Markov; use its .npz file.")
    probabilities = read_numbers(sheet, "probability", thousands=False) if "probability" in cells else np.ones(count)
    sheet.warn_of_ignored()
    places = (sheet.place(row) for row in range(count))
    return zip(places, steps, cells["state"], cells["action"], probabilities.tolist(), strict=True)


def id_finder(what: str, ids: tuple[Id, ...]) -> Callable[[Any], int]:
    """A fast look-up of the index of an id, which may be given as text or with a spreadsheet's apostrophe."""
    index = {str(item): position for position, item in enumerate(ids)}

    def find(wanted: Any) -> int:
        text = str(np.asarray(wanted).item() if getattr(wanted, "ndim", None) == 0 else wanted)
        if (position := index.get(text, index.get(text.removeprefix("'")))) is not None:
            return position
        if (position := index.get(str(to_id(text)))) is not None:
            return position
        raise unknown(what, wanted, ids)

    return find


def _tabulate(mdp: MDP, rules: Iterator[_Rule]) -> np.ndarray:
    """[H, S, A] probabilities, all 0 where nothing was said."""
    find_state, find_action = id_finder("state", mdp.labels.states), id_finder("action", mdp.labels.actions)
    table = np.zeros((1 if mdp.endless else mdp.horizon, mdp.num_states, mdp.num_actions))
    places = {}
    for place, step, state_id, action_id, probability in rules:
        if step is not None and mdp.endless:
            raise InputError(
                f"{place}: with no horizon the rules may not depend on the step; remove it, or use an .npz file."
            )
        try:
            state = find_state(state_id)
            if mdp.terminal[state]:
                continue
            action = find_action(action_id)
            if isinstance(probability, float):
                probability = probability_array("probability", probability).item()
            check_number("probability", probability, at_least=0, at_most=1 + 1e-9)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        entries = table[slice(None) if step is None else slice(step, step + 1), state, action]
        if entries.any():
            raise InputError(f"{place}: state {state_id!r}, action {action_id!r} is listed twice; keep one.")
        entries[:] = probability
        places[step, state] = place
    sums = table.sum(-1)
    for (step, state), place in places.items():
        if abs((total := sums[step or 0, state]) - 1) > _ROUNDING:
            raise InputError(
                f"{place}: the actions of state {mdp.labels.states[state]!r} have probabilities that sum to "
                f"{total:.6g}; give it one action, or probabilities that sum to 1."
            )
    return table / np.where(sums > 0, sums, 1)[..., None]


def _complete(mdp: MDP, table: np.ndarray, name: str) -> None:
    """Fill in the states that need no rule, and refuse a missing or impossible action that can be reached."""
    reached, labels = np.asarray(mdp.start) > 0, mdp.labels
    given = table.copy() if mdp.endless else table
    for step in range(mdp.num_states if mdp.endless else mdp.horizon):
        rule = at_step_on_host(table, step)
        rule[:] = at_step_on_host(given, step)
        allowed, silent = at_step_on_host(mdp.allowed, step), np.logical_not(rule.any(-1))
        impossible = (rule > 0) & ~allowed
        if (wrong := reached & (impossible.any(-1) | (silent & (allowed.sum(-1) > 1)))).any():
            state = wrong.argmax()
            fault = "no action" if silent[state] else f"the action {labels.actions[impossible[state].argmax()]!r}"
            choices = ", ".join(str(labels.actions[action]) for action in np.flatnonzero(allowed[state]))
            raise InputError(
                f"{name} gives {fault} for state {labels.states[state]!r}, which it can reach after {step} "
                f"step{'s' * (step != 1)}; give one of that state's actions: {choices}."
            )
        free = silent | impossible.any(-1)
        rule[free] = np.arange(mdp.num_actions) == allowed[free].argmax(-1)[:, None]
        taken = (reached[:, None] & (rule > 0))[..., None] & (at_step_on_host(mdp.probability, step) > 0)
        before, reached = reached, np.isin(np.arange(mdp.num_states), at_step_on_host(mdp.next_state, step)[taken])
        if mdp.endless and ((reached := reached | before) == before).all():
            return
