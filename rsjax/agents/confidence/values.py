"""V-Est on a finite class of values: by likelihood (Algorithm 9), and by least squares (Algorithm 8)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence.base import Estimator, log, once_an_episode
from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Index, Scalar, check_memory, is_traced
from rsjax.core.numerics import add_up, once_on_host, take_rows, total
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import Trajectory
from rsjax.mdp.rollout import inverse_cdf
from rsjax.operators.statistics.finite import Losses, TableRegression, most_uncertain
from rsjax.risk import RiskMeasure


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
        return task.policies._cdfs_under(rules, cls.visited(task.values.laws[step + 1], trajectory, step + 1))


class ValueMLE(ValueEstimator):
    """V-Est-MLE (Algorithm 9): the candidates under which the sampled targets are nearly most likely.

    When a transition arrives, z′ is drawn once from the next step's candidate under the policy, and z = r + z′. With
    ℓ(f) = Σ log f(z | s, y, a) over the transitions of the step, the constraint is ℓ(f) ≥ max ℓ − γ.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius log(H|Π|J²/δ), by Ville's inequality, or log|F| + log|Π| + log(KH/δ) as in Theorem 7.6."""
        if name == "tight":
            return _log_constraints(task) - log(delta)
        return _log_members(task) + log(episodes * task.horizon / delta)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Array]:
        """The log-probabilities of each step, [S, levels, A, X, J]."""
        return _tables(task.values.laws, log)

    def init(self, context: Context) -> list[Losses]:
        return [Losses.zeros(*shape) for shape in self.shapes(context.task)]

    def update(
        self, context: Context, state: list[Losses], trajectory: Trajectory, *, key: jax.Array, **_: object
    ) -> list[Losses]:
        sizes = [rules * targets for rules, targets, _ in self.shapes(context.task)]
        draws = jnp.split(jax.random.uniform(key, (sum(sizes),), jnp.float32), np.cumsum(sizes[:-1], dtype=int))
        updated = []
        for step, (losses, table, draw) in enumerate(zip(state, context.prepared, draws, strict=True)):
            cdfs = jnp.moveaxis(self.targets(context.task, trajectory, step), -1, 0)
            z = trajectory.shift[step] + inverse_cdf(cdfs, draw.reshape(cdfs.shape[1:]))
            terms = take_rows(table, *_visited_cell(table, trajectory, step), z)  # log f(z | s, y, a)
            updated.append(losses.add(-jnp.maximum(terms, losses.log_floor[..., None])))
        return updated

    def violation(self, context: Context, state: list[Losses], radius: Scalar) -> list[jax.Array]:
        return [losses.violation(radius) for losses in state]


class ValueLSR(ValueEstimator):
    """V-Est-LSR (Algorithm 8): the candidates whose CDFs are near the least-squares one's, at the points seen so far.

    Each transition regresses F_h(x | s, y, a) on the next step's CDF at x − r, at the x where the present set disagrees
    most (Eq. 9). The constraint is that the squared distance from the least-squares candidate, Eq. (8), is at most γ.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius 2 log(H|Π|J²/δ), by Lemma H.2 with σ = ½, or 16 log(HK²/δ) + log|Π| + log|F| as in Theorem 7.5."""
        if name == "tight":
            return 2 * (_log_constraints(task) - log(delta))
        return 16 * log(float(task.horizon * episodes**2) / delta) + _log_members(task)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Array]:
        """The CDFs of each step, [S, levels, A, X, J]."""
        pairs = zip(self.shapes(task), task.values.laws, strict=True)
        needed = 8.0 * sum(rules * targets * probs[0].size for (rules, targets, _), probs in pairs)
        advice = 'Use estimator="mle", or smaller classes.'
        check_memory("the regression counts of one run", needed, advice, share=MEMORY_SHARE)
        return _tables(task.values.laws, lambda probs: probs.cumsum(-1))

    def init(self, context: Context) -> list[TableRegression]:
        return list(map(TableRegression.empty, self.shapes(context.task), context.prepared))

    def update(
        self, context: Context, state: list[TableRegression], trajectory: Trajectory, *, radius: Scalar, **_: object
    ) -> list[TableRegression]:
        updated, points = [], _most_uncertain(trajectory, context, state, radius)[1]
        for step, (old, table, x) in enumerate(zip(state, context.prepared, points, strict=True)):
            following, at = self.targets(context.task, trajectory, step), x[..., None] - trajectory.shift[step]
            # The target is F_{h+1}(x − r), which is 0 below its support and 1 above.
            target = total(following * (jnp.minimum(at, following.shape[2] - 1) == jnp.arange(following.shape[2])), 2)
            updated.append(old.add(table, (*_visited_cell(table, trajectory, step), x), target))
        return updated

    def violation(self, context: Context, state: list[TableRegression], radius: Scalar) -> list[jax.Array]:
        return [step.distance - radius for step in state]  # Eq. (8)

    def set_width(
        self, context: Context, state: list[TableRegression], trajectory: Trajectory, *, choice: Index, radius: Scalar
    ) -> jax.Array:
        """The sum over the steps of the maximum in Eq. (9), for the policy played and the widest of its targets."""
        widths, _ = _most_uncertain(trajectory, context, state, radius)
        rules = self.next_rules(context.task, choice)
        return add_up(step[rule].max() for step, rule in zip(widths, rules, strict=True))


@once_an_episode
def _most_uncertain(
    trajectory: Trajectory, context: Context, state: list[TableRegression], radius: Scalar
) -> tuple[tuple[jax.Array, ...], ...]:
    """Eq. (9) at each step: the set's width and the x that has it, for each rule and candidate of the next step."""
    found = (
        most_uncertain(table[_visited_cell(table, trajectory, step)], old.distance, radius)
        for step, (table, old) in enumerate(zip(context.prepared, state, strict=True))
    )
    return tuple(zip(*found, strict=True))


@once_on_host
def _tables(steps: tuple[Array, ...], entries: Callable[[Array], Array]) -> list[Array]:
    """The `entries` of each step's [J, ...] as [..., J]. NumPy does it where it can: JAX would compile every shape."""
    with np.errstate(divide="ignore"):
        return [(jnp if is_traced(step) else np).moveaxis(entries(step), 0, -1).copy() for step in steps]


def _visited_cell(table: jax.Array, trajectory: Trajectory, step: int) -> tuple[Index, ...]:
    """The (state, level, action) of a step, as an index into a table [S, levels, A, ...]."""
    level = trajectory.level[step] if table.shape[1] > 1 else 0
    return trajectory.observation[step], level, trajectory.action[step]


def _log_constraints(task: Task) -> float:
    """The logarithm of H|Π|J², which bounds the number of constraints on the true chains."""
    return np.log(float(task.horizon * len(task.policies) * max(task.values.counts) ** 2))


def _log_members(task: Task) -> float:
    """The sum log|F| + log|Π|, where F is the set of chains."""
    return np.log([*task.values.counts, len(task.policies)]).sum()
