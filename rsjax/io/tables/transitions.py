"""Transition tables: one row for each outcome of a state and action."""

import dataclasses
from typing import Any

import numpy as np

from rsjax.core import InputError, check_count, unknown
from rsjax.io.tables.cells import (
    describe,
    id_value,
    read_flags,
    read_ids,
    read_infinite,
    read_numbers,
    read_probabilities,
    to_id,
)
from rsjax.io.tables.probabilities import drop_forbidden, normalise
from rsjax.io.tables.sheet import Columns, Sheet, warn
from rsjax.io.tables.terminal_column import outcome_rows, read_terminal_column
from rsjax.io.tables.wildcards import expand_wildcards
from rsjax.io.termination import end_episodes
from rsjax.mdp import MDP, Id, Labels, Start, TerminalReward, from_outcomes
from rsjax.mdp.horizon import MOST_STEPS
from rsjax.mdp.inputs import refuse_endless

_NAMES = {
    "state": "state s from idstatefrom statefrom fromstate idstate stateid currentstate source sourcestate origin",
    "action": "action a idaction actionid act decision choice control",
    "next_state": "nextstate to idstateto stateto tostate snext statenext nexts next sprime sp s2 state2 newstate "
    "successor target targetstate destination dest nextstateid",
    "probability": "probability prob p pr proba probabilities transitionprobability transitionprob chance",
    "reward": "reward r rew payoff profit",
    "cost": "cost loss",
    "step": "step t h time timestep stage period epoch idstep",
    "model": "idoutcome model idmodel modelid",
    "terminated": "terminated done terminal isterminal",
    "terminal_reward": "terminalreward terminalpayoff finalreward",
    "terminal_cost": "terminalcost finalcost",
}
COLUMNS = Columns(
    {role: names.split() for role, names in _NAMES.items()},
    [["state"], ["next_state"], ["probability"], ["reward", "cost"]],
    {"state": ["startstate"], "next_state": ["endstate"]},
)


@dataclasses.dataclass(frozen=True)
class TransitionTable:
    """A checked transition table: vectors with one entry for each row of `sheet`, with ids as indices."""

    sheet: Sheet
    labels: Labels
    models: tuple[Id, ...]
    model: np.ndarray
    step: np.ndarray | None
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    amount: np.ndarray
    ends: np.ndarray
    terminal_amounts: np.ndarray | None  # [models, S]


def read_transitions(sheet: Sheet) -> TransitionTable:
    """Parse and check a table. Rows of probability 0 and forbidden actions are dropped, so they introduce no ids."""
    written, sheet = sheet, outcome_rows(sheet)
    infinite = read_infinite(sheet)
    sheet, probability, infinite = expand_wildcards(sheet, read_probabilities(sheet, infinite), infinite)
    sheet, probability = drop_forbidden(sheet, probability, infinite)
    probability = normalise(sheet, probability)
    sheet, probability = sheet.select(probability > 0), probability[probability > 0]
    states, (state, next_state) = read_ids(sheet, "state", "next_state")
    (actions, (action,)), (models, (model,)) = (
        read_ids(sheet, role) if role in sheet.cells else ((0,), [np.zeros_like(state)]) for role in ("action", "model")
    )
    labels = Labels(states, actions, sheet.sense)
    _check_spelling(sheet, states, state, next_state)
    step = read_steps(sheet) if "step" in sheet.cells else None
    amount = read_numbers(sheet, labels.sense)
    ends = read_flags(sheet, "terminated") if "terminated" in sheet.cells else np.zeros(len(state), bool)
    paid = read_terminal_column(written, states, models)
    sheet.warn_of_ignored()
    return TransitionTable(
        sheet, labels, models, model, step, state, action, next_state, probability, amount, ends, paid
    )


def read_steps(sheet: Sheet, *, gaps: bool = False) -> np.ndarray:
    """The step column, counted from 0. The table may count from 0 or from 1."""
    step = read_numbers(sheet, "step")
    if (wrong := (step != np.round(step)) | (step < 0) | (step > MOST_STEPS)).any():
        raise sheet.error(wrong.argmax(), f"step is {step[wrong][0]:g}; it must be a whole number from 0 or 1 up.")
    present = np.unique(step)
    expected = min(present[0], 1) + np.arange(len(present))
    if not gaps and (skipped := present != expected).any():
        found, absent = present[skipped][0], expected[skipped][0]
        message = f"step is {found:g}, and no row has step {absent:g}; number the steps from 0 or 1 without gaps."
        raise sheet.error((step == found).argmax(), message)
    return (step - expected[0]).astype(np.int64)


def one_model(outcomes: TransitionTable, model: Id | None, **options: Any) -> MDP:
    """The MDP of a table, or of the one of its models with this id."""
    name, models = outcomes.sheet.name, outcomes.models
    if model is None:
        if len(models) > 1:
            raise InputError(
                f"{name} is a class of {len(models):,} models, with ids from {models[0]!r} to {models[-1]!r}. Pick one "
                f"with --model {models[0]} (model={models[0]!r}), or read them all with rsjax.io.load_models."
            )
        return _build(outcomes, 0, **options)
    if "model" not in outcomes.sheet.cells:
        raise InputError(f"model is {model!r}, but {name} has no idoutcome column; leave the model out.")
    if to_id(model) not in models:
        raise unknown(f"model of {name}", model, models)
    return _build(outcomes, models.index(to_id(model)), **options)


def all_models(outcomes: TransitionTable, **options: Any) -> list[MDP]:
    """The MDP of each model, in the order of their ids. They must list the same states and actions."""
    pair = outcomes.state * len(outcomes.labels.actions) + outcomes.action
    for index, model in enumerate(outcomes.models):
        if (absent := ~np.isin(pair, pair[outcomes.model == index])).any():
            row = absent.argmax()
            pair_name = describe(outcomes.sheet, row, "state", "action")
            raise outcomes.sheet.error(row, f"model {model!r} has no rows for {pair_name}, or forbids it; add them.")
    return [_build(outcomes, index, **options) for index in range(len(outcomes.models))]


def _build(
    outcomes: TransitionTable,
    model: int,
    *,
    horizon: int | None,
    start: Start,
    terminal_reward: TerminalReward,
    **options: Any,
) -> MDP:
    name, labels, rows = outcomes.sheet.name, outcomes.labels, outcomes.model == model
    if outcomes.step is not None:
        refuse_endless(horizon, f"the step column of {name}")
        steps = int(outcomes.step.max()) + 1
        horizon = steps if horizon is None else check_count("horizon", horizon)
        if horizon > steps:
            raise InputError(f"horizon is {horizon}, but the step column of {name} covers {steps}; use at most that.")
        rows &= outcomes.step < horizon
    if horizon is None:
        raise InputError(
            f"{name} does not say how long an episode is; give a horizon (--horizon), its number of steps."
        )
    if start is None:
        _require_numbered_states(outcomes)
    state, step = outcomes.state[rows], None if outcomes.step is None else outcomes.step[rows]
    if terminal_reward is None and outcomes.terminal_amounts is not None:
        terminal_reward = outcomes.terminal_amounts[model]
    next_state, ending = end_episodes(
        state, outcomes.next_state[rows], outcomes.ends[rows], labels, _as_ids(start, labels), terminal_reward
    )
    columns = (state, outcomes.action[rows], next_state, outcomes.probability[rows], outcomes.amount[rows])
    options |= {"actions": labels.actions, "sense": labels.sense, **ending}
    mdp = from_outcomes(*columns, horizon=horizon, step=step, **options)
    if step is not None:
        _warn_of_idle_states(outcomes.sheet.select(rows), mdp, step, state, next_state)
    return mdp


def _as_ids(start: Start, labels: Labels) -> Start:
    """`start` with an id that was typed as text read as the file's cells were, so that "1.0" finds state 1."""
    return to_id(start.strip()) if isinstance(start, str) and to_id(start.strip()) in labels.states else start


def _require_numbered_states(outcomes: TransitionTable) -> None:
    """Only numbers give a default start: the lowest."""
    name, states = outcomes.sheet.name, outcomes.labels.states
    if any(id_value(states[index]) is None for index in np.unique(outcomes.state)):
        raise InputError(
            f"the states of {name} have names, so none is the first; give a start, such as --start "
            f"{states[outcomes.state[0]]} (start={states[outcomes.state[0]]!r})."
        )


def _check_spelling(sheet: Sheet, states: tuple[Id, ...], state: np.ndarray, next_state: np.ndarray) -> None:
    """Catch names that differ only in case or spacing, since the slip would pass for another state."""
    seen: dict[str, int] = {}
    for index, name in enumerate(states):
        other = seen.setdefault("".join(str(name).casefold().split()), index)
        if other == index:
            continue
        rare, usual = sorted([other, index], key=lambda candidate: np.count_nonzero(state == candidate))
        place = sheet.place(((state == rare) | (next_state == rare)).argmax())
        if rare not in state:
            raise InputError(
                f"{place}: state {states[rare]!r} has no rows, and looks like {states[usual]!r}. Spell them alike, "
                "or give a terminal state a name of its own."
            )
        warn(f"{place}: {states[rare]!r} and {states[usual]!r} were taken as two states; spell one state one way.")


def _warn_of_idle_states(sheet: Sheet, mdp: MDP, step: np.ndarray, state: np.ndarray, next_state: np.ndarray) -> None:
    """Name a state that can be reached at a step for which it has no rows, although it has some for other steps."""
    reached = mdp.start > 0
    for now in range(mdp.horizon):
        rows = step == now
        idle = reached & ~mdp.terminal
        idle[state[rows]] = False
        if now and idle.any():  # The constructor has warned of the first step.
            warn(
                f"{sheet.name}: state {mdp.labels.states[idle.argmax()]!r} can be reached after {now} steps, and has "
                "no rows for the step that follows. It stays where it is and pays 0 there; add rows if that is wrong."
            )
            return
        reached = np.isin(np.arange(mdp.num_states), next_state[rows & reached[state]])
