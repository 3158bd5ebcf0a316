"""The interchangeable part of the meta-algorithms: M-Est of Algorithm 1 and V-Est of Algorithm 2."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Index, InputError, Node, Scalar, is_traced
from rsjax.core.numerics import matmul, running_total
from rsjax.hypotheses.greedy_policies import GreedyPolicies
from rsjax.mdp import Trajectory
from rsjax.risk import RiskMeasure


class Estimator(Node):
    """Turns trajectories into a confidence set. A subclass gives `init`, `update` and `violation`.

    It is M-Est in line 6 of Algorithm 1, or V-Est in that of Algorithm 2. The methods are pure and are written for one
    run. ``context.prepared`` is the answer of this class's `prepare`.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius called "tight" or "theory": one that keeps the truth in the set with probability 1 − `delta`."""
        raise InputError(f"{type(self).__name__} has no radius named {name!r}; give the agent a number as its radius.")

    def prepare(self, task: Task, risk: RiskMeasure) -> Any:
        """The work that no seed changes."""
        return None

    def init(self, context: Context) -> Any:
        """The statistics before any data: a pytree of arrays whose shapes and types never change."""
        raise NotImplementedError

    def update(
        self, context: Context, state: Any, trajectory: Trajectory, *, choice: Index, radius: Scalar, key: jax.Array
    ) -> Any:
        """The statistics after one more trajectory. `choice` is the index of the optimistic model or policy."""
        raise NotImplementedError

    def violation(self, context: Context, state: Any, radius: Scalar) -> Any:
        """How far outside the confidence set each candidate is: at most 0 for its members."""
        raise NotImplementedError

    def set_width(
        self, context: Context, state: Any, trajectory: Trajectory, *, choice: Index, radius: Scalar
    ) -> jax.Array | None:
        """How much two members of the set can disagree at the trajectory's steps, summed over the steps.

        The results hold its running sum as `cumulative_width`. By default it is None, and nothing is recorded. A
        subclass that changes `prepare`, `init`, `update` or `violation` does not inherit it.
        """
        return None


class ModelEstimator(Estimator):
    """An estimator over ``context.task.models``. Its `violation` has one number for each model."""


class ValueEstimator(Estimator):
    """An estimator over ``context.task.values`` and ``context.task.policies``.

    Its `violation` has one array [G, J', J] per step h: the constraint on each of the step's J candidates, given one of
    the G decision rules and one of the J' candidates of step h + 1. At the last step G and J' are 1. So policies that
    agree at a step share that step's statistics. In greedy play G counts the thresholds, each candidate has its own
    rule at each of them, and `choice` is the index of the threshold.
    """

    @staticmethod
    def shapes(task: Task) -> list[tuple[int, int, int]]:
        """(G, J', J) at each step."""
        rules = [len(rules) for rules in task.policies.rules[1:]] + [1]
        return list(zip(rules, (*task.values.counts[1:], 1), task.values.counts, strict=True))

    @staticmethod
    def next_rules(task: Task, policy: Index) -> list[Index]:
        """At each step, the index along G of the decision rule that `policy` follows at the next."""
        rules, tail = [], policy
        for rest_of, rule_of in zip(task.policies.rest_of, task.policies.rule_of[1:], strict=False):
            tail = jnp.asarray(rest_of)[tail]
            rules.append(jnp.asarray(rule_of)[tail])
        return [*rules, 0]

    @staticmethod
    def visited(table: Array, trajectory: Trajectory, step: int) -> jax.Array:
        """The entries [members, ...] of a table [members, S, levels, ...] at the trajectory's state and level."""
        level = trajectory.level[step] if table.shape[2] > 1 else 0
        return jnp.asarray(table)[:, trajectory.observation[step], level]

    @classmethod
    def targets(cls, task: Task, trajectory: Trajectory, step: int) -> jax.Array:
        """[G, J', X']: the CDF of the reward-to-go after `step`, from where the trajectory went next."""
        if step == task.horizon - 1:
            return jnp.ones((1, 1, 1))
        rules = cls.visited(task.policies.rules[step + 1], trajectory, step + 1)
        laws = cls.visited(task.values.laws[step + 1], trajectory, step + 1)
        if isinstance(task.policies, GreedyPolicies):
            return running_total(laws[jnp.arange(len(laws)), rules])
        cdfs = matmul(laws, jnp.tri(laws.shape[-1], dtype=laws.dtype).T)
        return jnp.swapaxes(matmul(rules[None], cdfs), 0, 1)


def width_of(
    estimator: Estimator, context: Context, state: Any, trajectory: Trajectory | None, choice: Index, radius: Scalar
) -> jax.Array | None:
    """The estimator's `set_width`, unless that was written for the statistics of another."""
    parts = {"prepare", "init", "update", "violation", "set_width"}
    last = next(vars(owner) for owner in type(estimator).__mro__ if parts & vars(owner).keys())
    if trajectory is None or "set_width" not in last:
        return None
    return estimator.set_width(context, state, trajectory, choice=choice, radius=radius)


def log(value: Scalar) -> Array:
    """The logarithm, in float64 unless `value` is traced."""
    return jnp.log(value) if is_traced(value) else np.log(value)


def candidates_last(table: Array) -> Array:
    """A table [J, ...] as [..., J]. NumPy does it where it can, since every step's shape would be compiled."""
    return np.moveaxis(table, 0, -1).copy() if isinstance(table, np.ndarray) else jnp.moveaxis(table, 0, -1)


def visited_cell(table: jax.Array, trajectory: Trajectory, step: int) -> tuple[Index, ...]:
    """The (state, level, action) of a step, as an index into a table [S, levels, A, ...]."""
    level = trajectory.level[step] if table.shape[1] > 1 else 0
    return trajectory.observation[step], level, trajectory.action[step]


def log_constraints(task: Task) -> float:
    """The logarithm of H|Π|J², which bounds the number of constraints on the true chains."""
    return np.log(float(task.horizon * len(task.policies) * max(task.values.counts) ** 2))


def log_members(task: Task) -> float:
    """The sum log|F| + log|Π|, where F is the set of chains."""
    return np.log([*task.values.counts, len(task.policies)]).sum()
