"""Transition tables: one row for each outcome of a state and action."""

import dataclasses
from typing import Any

import numpy as np

from rsjax.core import InputError, check_count, unknown
from rsjax.io.tables.cells import id_value, read_flags, read_ids, read_numbers, to_id
from rsjax.io.tables.sheet import Columns, Sheet, warn
from rsjax.io.termination import end_episodes
from rsjax.mdp import MDP, Id, Labels, Start, from_outcomes
from rsjax.mdp.build import PROBABILITY_TOLERANCE, start_law
from rsjax.mdp.horizon import MOST_STEPS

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
}
COLUMNS = Columns(
    {role: names.split() for role, names in _NAMES.items()},
    [["state"], ["action"], ["next_state"], ["probability"], ["reward", "cost"]],
)

_MOST_ROUNDING, _QUIET_ROUNDING = 0.025, 0.002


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


def read_transitions(sheet: Sheet) -> TransitionTable:
    """Parse and check a table. Rows of probability 0 are dropped, so they introduce no states."""
    probability = _probabilities(sheet)
    sheet, probability = sheet.select(probability > 0), probability[probability > 0]
    states, (state, next_state) = read_ids(sheet, "state", "next_state")
    actions, (action,) = read_ids(sheet, "action")
    models, (model,) = read_ids(sheet, "model") if "model" in sheet.cells else ((0,), [np.zeros_like(state)])
    labels = Labels(states, actions, "cost" if "cost" in sheet.cells else "reward")
    _check_spelling(sheet, states, state, next_state)
    step = read_steps(sheet) if "step" in sheet.cells else None
    amount = read_numbers(sheet, labels.sense)
    ends = read_flags(sheet, "terminated") if "terminated" in sheet.cells else np.zeros(len(state), bool)
    sheet.warn_of_ignored()
    return TransitionTable(sheet, labels, models, model, step, state, action, next_state, probability, amount, ends)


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
            pair_name = _describe(outcomes.sheet, row, ["state", "action"])
            raise outcomes.sheet.error(row, f"model {model!r} has no rows for {pair_name}; add them.")
    return [_build(outcomes, index, **options) for index in range(len(outcomes.models))]


def _build(outcomes: TransitionTable, model: int, *, horizon: int | None, start: Start, **options: Any) -> MDP:
    name, labels, rows = outcomes.sheet.name, outcomes.labels, outcomes.model == model
    if outcomes.step is not None:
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
        start = _lowest_state(outcomes, announce=model == 0)
    state, step = outcomes.state[rows], None if outcomes.step is None else outcomes.step[rows]
    law = start_law(_as_ids(start, labels), labels)
    next_state, law, states, terminal = end_episodes(
        state, outcomes.next_state[rows], outcomes.ends[rows], law, labels.states
    )
    columns = (state, outcomes.action[rows], next_state, outcomes.probability[rows], outcomes.amount[rows])
    options |= {"states": states, "actions": labels.actions, "sense": labels.sense}
    mdp = from_outcomes(*columns, horizon=horizon, step=step, start=law, terminal=terminal, **options)
    if step is not None:
        _warn_of_idle_states(outcomes.sheet.select(rows), mdp, step, state, next_state)
    return mdp


def _as_ids(start: Start, labels: Labels) -> Start:
    """`start` with an id that was typed as text read as the file's cells were, so that "1.0" finds state 1."""
    return to_id(start.strip()) if isinstance(start, str) and to_id(start.strip()) in labels.states else start


def _lowest_state(outcomes: TransitionTable, *, announce: bool) -> Id:
    name, states = outcomes.sheet.name, outcomes.labels.states
    if any(id_value(states[index]) is None for index in np.unique(outcomes.state)):
        raise InputError(
            f"the states of {name} have names, so none is the first; give a start, such as --start "
            f"{states[outcomes.state[0]]} (start={states[outcomes.state[0]]!r})."
        )
    if announce and 0 not in outcomes.state:
        warn(f"{name}: the start is the lowest id, {states[0]!r}, which is terminal; give another start (--start).")
    return states[0]


def _describe(sheet: Sheet, row: Any, roles: list[str]) -> str:
    return ", ".join(f"{role} {to_id(sheet.cells[role][row])!r}" for role in roles)


def _probabilities(sheet: Sheet) -> np.ndarray:
    """The probability column, normalised where rounding to the digits shown explains a sum that is not 1."""
    probability = read_numbers(sheet, "probability", thousands=False)
    if (probability < 0).any():
        row = (probability < 0).argmax()
        raise sheet.error(row, f"probability is {probability[row]:g}; it must be at least 0.")
    roles = [role for role in ("state", "action", "step", "model") if role in sheet.cells]
    keys = np.stack([read_ids(sheet, role)[1][0] for role in roles], 1)
    group = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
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
        return f"{place}: the probabilities of {_describe(sheet, row, roles)} sum to {total}"

    if (wrong := (off > np.maximum(rounding, PROBABILITY_TOLERANCE * (1 + 1e-6)))[group]).any():
        row = wrong.argmax()
        fix = f"correct them so that they sum to {'100%' if percent else '1'}."
        if sums[group[row]] == 0:
            fix = "delete the rows if the state does not have this action."
        elif sums[group[row]] > 1.5 and sheet.ignored:
            fix += f" If the column {sheet.ignored[0]!r} tells these rows apart, rename it step or idoutcome."
        elif sums[group[row]] > 1.5:
            fix += " Rows that are listed twice add up."
        elif (rest := (np.abs(sums[group] + sums[group[row]] - 1) < 1e-6) & (group != group[row])).any():
            other = f"{_describe(sheet, rest.argmax(), roles)} ({sheet.unit} {sheet.lines[rest.argmax()]})"
            fix += f" The rest is listed under {other}: is an id mistyped?"
        raise InputError(f"{report(row)}; {fix}")
    if off.max() > _QUIET_ROUNDING:
        warn(f"{report(off[group].argmax())}. This was taken as rounding, and every such set was scaled to sum to 1.")
    return probability / sums[group]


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
        if idle.any():
            warn(
                f"{sheet.name}: state {mdp.labels.states[idle.argmax()]!r} can be reached after {now} steps, and has "
                "no rows for the step that follows. It stays where it is and pays 0 there; add rows if that is wrong."
            )
            return
        reached = np.isin(np.arange(mdp.num_states), next_state[rows & reached[state]])
