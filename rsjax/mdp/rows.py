"""An MDP's outcomes in compressed rows, whose size follows the number of outcomes and not the widest row."""

import dataclasses
import functools
from typing import Self

import numpy as np
import scipy

from rsjax.core import Array, InputError, check_memory

NEEDS_NO_TABLES = "The mean, CVaR and mean-CVaR need no such tables."
_ADVICE = f"Use fewer states, fewer distinct actions or fewer steps. {NEEDS_NO_TABLES}"


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """R rows, one for each action that a state has, and their N outcomes. Every state has a row.

    A table for each of T steps is stored as one of T·S states, in which ``step * S + state`` leads to a plain state.
    """

    num_states: int
    state: np.ndarray  # [R], ascending.
    action: np.ndarray  # [R], ascending within a state.
    first: np.ndarray  # [R + 1]: the outcomes of a row are those from its entry to the next.
    to: np.ndarray  # [N].
    probability: np.ndarray  # [N], positive.
    reward: np.ndarray  # [N].

    @classmethod
    def of(
        cls, num_states: int, state: np.ndarray, action: np.ndarray, widths: np.ndarray, *outcomes: np.ndarray
    ) -> Self:
        """The rows with these numbers of outcomes. `outcomes` are the next states, probabilities and rewards."""
        indices = (np.ascontiguousarray(x, np.int32) for x in (state, action, offsets(widths), outcomes[0]))
        return cls(num_states, *indices, *(np.ascontiguousarray(x, float) for x in outcomes[1:]))

    @classmethod
    def of_tables(cls, allowed: np.ndarray, *tables: np.ndarray) -> Self:
        """The rows of the [T, S, A] `allowed` actions, from [T, S, A, O] next states, probabilities and rewards."""
        shape = (max(len(table) for table in (allowed, *tables)), *allowed.shape[1:])
        step, state, action = where = np.nonzero(np.broadcast_to(allowed, shape))
        listed = [np.broadcast_to(table, (*shape, table.shape[-1]))[where] for table in tables]
        used, to = listed[1] > 0, listed[0]
        if not (
            allowed.any(-1).all() and used.any(1).all() and to.min() >= 0 and to.max() < shape[1]
        ):  # Kernels trust it.
            raise InputError(
                "the MDP's arrays leave a state with no outcome, or lead to no state; edit it with replace."
            )
        return cls.of(shape[1], step * shape[1] + state, action, used.sum(1), *(table[used] for table in listed))

    @functools.cached_property
    def first_row(self) -> np.ndarray:
        """[T·S + 1]: the rows of a state are those from its entry to the next."""
        return offsets(np.bincount(self.state))

    @property
    def steps(self) -> int:
        """T."""
        return int(self.state[-1]) // self.num_states + 1

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """[R], the number of outcomes."""
        return np.diff(self.first)

    @functools.cached_property
    def widest(self) -> int:
        """O."""
        return int(self.widths.max())

    @functools.cached_property
    def source(self) -> np.ndarray:
        """[N], the state that each outcome leaves."""
        return self.spread(self.state)

    @functools.cached_property
    def mean_reward(self) -> np.ndarray:
        """[R]."""
        return self.mean(self.reward)

    @functools.cached_property
    def matrix(self) -> "scipy.sparse.csr_array":
        """The R × S probabilities. A row may list a next state several times."""
        return scipy.sparse.csr_array((self.probability, self.to, self.first), (len(self.state), self.num_states))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """For each outcome, the entry of its row."""
        return np.repeat(values, self.widths)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """For each row, the expectation of the outcomes' entries."""
        return np.add.reduceat(self.probability * values, self.first[:-1])

    def all(self, holds: np.ndarray) -> np.ndarray:
        """For each row, whether this holds for all its outcomes."""
        return np.logical_and.reduceat(holds, self.first[:-1])

    def best(self, scores: np.ndarray) -> np.ndarray:
        """For each state, the first of its rows with the highest score."""
        top = np.flatnonzero(~(scores < np.maximum.reduceat(scores, self.first_row[:-1])[self.state]))
        return top[np.diff(self.state[top], prepend=-1) > 0].astype(np.int32)

    def chances(self, rule: np.ndarray) -> np.ndarray:
        """For each row, its probability under [T·S] actions or [T·S, A] probabilities."""
        return rule[self.state, self.action] if rule.ndim == 2 else 1.0 * (rule[self.state] == self.action)

    def find(self, state: np.ndarray, action: Array) -> np.ndarray:
        """The row of each state and action, or -1 if there is none."""
        wanted = (state.astype(np.int64) << 32) + action
        row = np.minimum(self._keys.searchsorted(wanted), len(self.state) - 1)
        return np.where(self._keys[row] == wanted, row, -1)

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return (self.state.astype(np.int64) << 32) + self.action

    def outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of outcomes of each of these rows, and the indices of them all."""
        return (widths := self.widths[rows]), ranges(self.first[rows], widths)

    def take(self, rows: np.ndarray) -> Self:
        """Only these rows, which are ascending and leave every state one."""
        widths, index = self.outcomes(rows)
        outcomes = self.to[index], self.probability[index], self.reward[index]
        return self.of(self.num_states, self.state[rows], self.action[rows], widths, *outcomes)

    def at(self, step: int) -> Self:
        """The table of one step."""
        if self.steps == 1:
            return self
        begin, end = self.first_row[[step * self.num_states, (step + 1) * self.num_states]]
        rows, index = slice(begin, end), slice(self.first[begin], self.first[end])
        outcomes = self.to[index], self.probability[index], self.reward[index]
        return self.of(
            self.num_states, self.state[rows] % self.num_states, self.action[rows], self.widths[rows], *outcomes
        )

    def by_action(self, values: np.ndarray, num_actions: int) -> np.ndarray:
        """[T, S, A]: the entry of each row, and 0 for the actions that do not exist."""
        size = self.steps * self.num_states * num_actions * values.itemsize
        check_memory(f"a table of {self.num_states:,} states and {num_actions:,} actions", size, _ADVICE)
        table = np.zeros((self.steps * self.num_states, num_actions), values.dtype)
        table[self.state, self.action] = values
        return table.reshape(self.steps, self.num_states, num_actions)

    def padded(self, num_actions: int) -> list[np.ndarray]:
        """The [T, S, A, O] next states, probabilities and rewards."""
        shape = (self.steps, self.num_states, num_actions, self.widest)
        what = "tables of {1:,} states with {2:,} actions of up to {3:,} outcomes".format(*shape)
        check_memory(what, 20 * np.prod(shape, dtype=float), _ADVICE)
        cells, tables = self.cells(num_actions), []
        for values in (self.to, self.probability, self.reward):
            tables.append(np.zeros(shape, values.dtype))
            tables[-1].reshape(-1)[cells] = values
        return tables

    def cells(self, num_actions: int) -> np.ndarray:
        """[N], the flat index of each outcome in a padded table."""
        return ranges((self.state.astype(np.int64) * num_actions + self.action) * self.widest, self.widths)


def offsets(counts: np.ndarray) -> np.ndarray:
    """Where each of some consecutive groups begins, and where the last ends."""
    return np.concatenate([np.zeros(1, np.int32), np.cumsum(counts, dtype=np.int32)])


def ranges(begins: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Several ranges of indices, one after another.

    >>> ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    index = np.repeat(begins - (np.cumsum(lengths) - lengths), lengths)
    index += np.arange(len(index))
    return index
