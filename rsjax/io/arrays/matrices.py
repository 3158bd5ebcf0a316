"""MDPs in matrices of transitions, dense or sparse. Sparse ones are never made dense."""

from typing import Any

import numpy as np
import scipy.sparse

from rsjax.core import InputError, finite_array
from rsjax.mdp import MDP, Sense, from_outcomes
from rsjax.mdp.inputs import FORBIDDEN, probability_array, reward_array


def count_axes(given: Any) -> int:
    """The number of axes of an array, a sparse matrix, or nested lists of either, judged by their first entries."""
    nested = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object and given.ndim)
    return 1 + count_axes(given[0]) if nested and len(given) else getattr(given, "ndim", 0)


def from_toolbox(transitions: Any, rewards: Any, *, sense: Sense, **options: Any) -> MDP:
    """An MDP with one matrix for each action, as the MDP toolboxes have it.

    Args:
        transitions: One S × S matrix for each action.
        rewards: [S], [S, A], or one S × S matrix for each action.
        sense: As in `from_outcomes`, as are the `options`.
    """
    if by_outcome := count_axes(rewards) == 3:
        rewards = _matrices("rewards", rewards, lambda label, values: reward_array(label, values, sense))
        shape, finite = (len(rewards), *rewards[0].shape), all(np.isfinite(matrix.data).all() for matrix in rewards)
    else:
        rewards = reward_array("rewards", rewards.toarray() if scipy.sparse.issparse(rewards) else rewards, sense)
        shape, finite = rewards.shape, np.isfinite(rewards).all()
    matrices = _matrices("transitions", transitions, lambda *entries: probability_array(*entries, finite=finite))
    states, actions = matrices[0].shape[0], len(matrices)
    if shape not in [(states,), (states, 1), (1, states), (states, actions), (actions, states, states)]:
        raise InputError(
            f"rewards has shape {shape}; it must be ({states},), ({states}, {actions}), or one {states} × {states} "
            "matrix for each action."
        )
    parts = []
    for action, matrix in enumerate(matrices):
        entries, witness = matrix.tocoo(), np.arange(states)
        if by_outcome:
            paid = rewards[action].tocoo()
            witness[paid.row[np.isinf(paid.data)]] = paid.col[np.isinf(paid.data)]
        # Each state is listed once more at probability 0, so that a row of zeros is reported or forbidden.
        state, to = np.append(entries.row, np.arange(states)), np.append(entries.col, witness)
        if by_outcome:
            reward = rewards[action][state, to]
        else:
            reward = rewards[state, action] if shape == (states, actions) else rewards.ravel()[state]
        parts.append((state, np.full(len(state), action), to, np.append(entries.data, np.zeros(states)), reward))
    columns = (np.concatenate(column) for column in zip(*parts, strict=True))
    return from_outcomes(*columns, sense=sense, **{"states": range(states), "actions": range(actions), **options})


def from_pairs(transitions: Any, rewards: Any, s_indices: Any, a_indices: Any, *, sense: Sense, **options: Any) -> MDP:
    """An MDP with one row for each of L state-action pairs, as QuantEcon has it.

    Args:
        transitions: [L, S].
        rewards: [L].
        s_indices: [L], the state of each pair. They count from 1 if they run up to S, and otherwise from 0.
        a_indices: [L], the action of each pair, counted in the same way.
        sense: As in `from_outcomes`, as are the `options`.
    """
    rewards = reward_array("R", rewards.toarray() if scipy.sparse.issparse(rewards) else rewards, sense).ravel()
    finite = np.isfinite(rewards).all()
    matrix = _matrix("Q", transitions, lambda *entries: probability_array(*entries, finite=finite))
    state, action = finite_array("s_indices", s_indices).ravel(), finite_array("a_indices", a_indices).ravel()
    if matrix.ndim != 2 or 0 in matrix.shape or {len(rewards), len(state), len(action)} != {matrix.shape[0]}:
        raise InputError(
            f"Q has shape {matrix.shape}, and R, s_indices and a_indices have {len(rewards)}, {len(state)} and "
            f"{len(action)} entries; give a row of Q and an entry of each of them for every state-action pair."
        )
    pairs, states = matrix.shape
    first = int(state.max() == states and state.min() > 0)
    for name, index, end in (("s_indices", state, first + states), ("a_indices", action, 2**31)):
        if (wrong := (index != np.round(index)) | (index < first) | (index >= end)).any():
            raise InputError(
                f"{name}[{wrong.argmax()}] is {index[wrong][0]:g}; it must be an index from {first} to {end - 1}."
            )
    if len(unique := np.unique(np.stack([state, action]), axis=1, return_index=True)[1]) < pairs:
        twice = np.setdiff1d(np.arange(pairs), unique)[0]
        raise InputError(f"s_indices and a_indices list state {state[twice]:g}, action {action[twice]:g} twice.")
    options = {"states": range(first, first + states), "actions": range(first, int(action.max()) + 1), **options}
    if len(options["states"]) != states:
        raise InputError(f"states lists {len(options['states'])} ids, and Q has {states} columns; give one for each.")
    # A state with no pair gets a forbidden one, so that it does not pass for terminal. Each pair is listed once more
    # at probability 0, so that a row of zeros is reported.
    absent, entries = np.setdiff1d(np.arange(states), state - first), matrix.tocoo()
    state, action = np.append(state - first, absent), np.append(action - first, 0 * absent)
    rewards = np.append(rewards, np.full(len(absent), FORBIDDEN[sense]))
    pair, zeros = np.append(entries.row, np.arange(len(state))), np.zeros(len(state))
    to, probability = np.append(entries.col, zeros), np.append(entries.data, zeros)
    return from_outcomes(state[pair], action[pair], to, probability, rewards[pair], sense=sense, **options)


def _matrix(label: str, given: Any, check: Any) -> Any:
    """A sparse matrix whose entries have passed `check`, or a checked array if `given` is no matrix."""
    if not scipy.sparse.issparse(given):
        return scipy.sparse.csr_array(array) if (array := check(label, given)).ndim == 2 else array
    matrix = scipy.sparse.csr_array(given)
    entries = check(f"the entries of {label}", matrix.data)
    return scipy.sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape, copy=True)


def _matrices(name: str, given: Any, check: Any) -> list[scipy.sparse.csr_array]:
    advice = 'give one S × S matrix for each action, or for (S, A, S) arrays use layout="state-first" or from_arrays'
    if scipy.sparse.issparse(given) or not np.iterable(given) or not (given := list(given)):
        raise InputError(f"{name} is not a sequence of matrices; {advice}.")
    matrices: list[Any] = []
    for action, entries in enumerate(given):
        matrix = _matrix(f"{name}[{action}]", entries, check)
        expected = matrices[0].shape if matrices else matrix.shape[:1] * 2
        if matrix.shape != expected or 0 in (matrix.ndim, *matrix.shape):
            raise InputError(f"{name}[{action}] has shape {matrix.shape}; {advice}.")
        matrices.append(matrix)
    return matrices
