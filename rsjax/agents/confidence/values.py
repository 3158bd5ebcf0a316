"""V-Est on a finite class of values: by likelihood (Algorithm 9), and by least squares (Algorithm 8)."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence.base import Estimator, log, once_an_episode
from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Index, Scalar, check_memory, is_traced
from rsjax.core.numerics import add_up, once_on_host, take_rows, total
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import Trajectory, Visits
from rsjax.mdp.rollout import inverse_cdf
from rsjax.operators.statistics.finite import Losses, TableRegression, most_uncertain, repeated
from rsjax.operators.statistics.transitions import Transitions, sum_over, sum_over_draws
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
    def targets(task: Task, trajectory: Trajectory | Transitions, step: int) -> jax.Array:
        """[G, J', X']: the CDF of the reward-to-go after `step`, from where the trajectory went next."""
        return _following(task, Transitions.of(trajectory), step, task.policies._cdfs_under)

    def needs_levels(self, context: Context) -> bool:
        return any(table.shape[2] > 1 for table in (*context.task.values.laws, *context.task.policies.rules))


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
        updated, seen = [], Transitions.of(trajectory)
        for step, (losses, table, draw) in enumerate(zip(state, context.prepared, draws, strict=True)):
            cdfs = jnp.moveaxis(self.targets(context.task, seen, step), -1, 0)
            drawn = inverse_cdf(cdfs, draw.reshape(cdfs.shape[1:]))
            updated.append(losses.add(_log_loss(losses, table, seen, step, drawn)))
        return updated

    def update_many(
        self, context: Context, state: list[Losses], visits: Visits, *, key: jax.Array, **_: object
    ) -> list[Losses]:
        task, best = context.task, [losses.best for losses in state]

        def terms(seen: Transitions, turn: Index) -> list[jax.Array]:
            def term(step: int, drawn: jax.Array, copies: jax.Array) -> jax.Array:
                return repeated(copies, _log_loss(state[step], context.prepared[step], seen, step, drawn), best[step])

            probs = [_following(task, seen, step, task.policies._under) for step in range(task.horizon)]
            return sum_over_draws(jax.random.fold_in(key, turn), probs, seen.size, term)

        return list(map(Losses.add, state, sum_over(visits, terms, by_outcome=True)))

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
        samples = _samples(trajectory, context, state, radius)
        return [old.add(*sample) for old, sample in zip(state, samples, strict=True)]

    def update_many(
        self, context: Context, state: list[TableRegression], visits: Visits, *, radius: Scalar, **_: object
    ) -> list[TableRegression]:
        def terms(seen: Transitions, _: Index) -> list[list[jax.Array]]:
            steps = zip(state, _samples(seen, context, state, radius), seen.size, strict=True)
            return [old.terms(*sample, count) for old, sample, count in steps]

        return list(map(TableRegression.add_terms, state, context.prepared, sum_over(visits, terms)))

    def violation(self, context: Context, state: list[TableRegression], radius: Scalar) -> list[jax.Array]:
        return [step.distance - radius for step in state]  # Eq. (8)

    def set_width(
        self, context: Context, state: list[TableRegression], trajectory: Trajectory, *, choice: Index, radius: Scalar
    ) -> jax.Array:
        """The sum over the steps of the maximum in Eq. (9), for the policy played and the widest of its targets."""
        widths, _ = _most_uncertain(trajectory, context, state, radius)
        rules = self.next_rules(context.task, choice)
        return add_up(step[rule].max() for step, rule in zip(widths, rules, strict=True))


def _following(task: Task, seen: Transitions, step: int, under: Callable[..., jax.Array]) -> jax.Array:
    """[G, J', X']: the next step's candidates `under` its rules, where the one outcome of `step` led."""
    if step == task.horizon - 1:
        return jnp.ones((1, 1, 1))
    state, level = seen.next_state[step, 0], seen.level[step] + seen.shift[step, 0]
    tables = task.policies.rules[step + 1], task.values.laws[step + 1]
    return under(*(jnp.asarray(table)[:, state, level if table.shape[2] > 1 else 0] for table in tables))


def _log_loss(losses: Losses, table: jax.Array, seen: Transitions, step: int, drawn: jax.Array) -> jax.Array:
    """[G, J', J]: −log f(z | s, y, a), where z is the step's reward plus the z′ that was `drawn`."""
    terms = take_rows(table, *_visited_cell(table, seen, step), seen.shift[step, 0] + drawn)
    return -jnp.maximum(terms, losses.log_floor[..., None])


def _samples(
    data: Trajectory | Transitions, context: Context, state: list[TableRegression], radius: Scalar
) -> Iterator[tuple[jax.Array, tuple[Index, ...], jax.Array]]:
    """Each step's table, its input (s, y, a, x) at the most uncertain x, and the mean target there."""
    seen, points = Transitions.of(data), _most_uncertain(data, context, state, radius)[1]

    def target(step: int, one: Transitions) -> jax.Array:
        """F_{h+1}(x − r), which is 0 below its support and 1 above."""
        cdfs, at = ValueEstimator.targets(context.task, one, step), points[step][..., None] - one.shift[step, 0]
        return total(cdfs * (jnp.minimum(at, cdfs.shape[2] - 1) == jnp.arange(cdfs.shape[2])), 2)

    for step, table in enumerate(context.prepared):
        inputs = *_visited_cell(table, seen, step), points[step]
        yield table, inputs, seen.mean(step, functools.partial(target, step))


@once_an_episode
def _most_uncertain(
    data: Trajectory | Transitions, context: Context, state: list[TableRegression], radius: Scalar
) -> tuple[tuple[jax.Array, ...], ...]:
    """Eq. (9) at each step: the set's width and the x that has it, for each rule and candidate of the next step."""
    found = (
        most_uncertain(table[_visited_cell(table, Transitions.of(data), step)], old.distance, radius)
        for step, (table, old) in enumerate(zip(context.prepared, state, strict=True))
    )
    return tuple(zip(*found, strict=True))


@once_on_host
def _tables(steps: tuple[Array, ...], entries: Callable[[Array], Array]) -> list[Array]:
    """The `entries` of each step's [J, ...] as [..., J]. NumPy does it where it can: JAX would compile every shape."""
    with np.errstate(divide="ignore"):
        return [(jnp if is_traced(step) else np).moveaxis(entries(step), 0, -1).copy() for step in steps]


def _visited_cell(table: jax.Array, seen: Transitions, step: int) -> tuple[Index, ...]:
    """The (state, level, action) of a step, as an index into a table [S, levels, A, ...]."""
    return seen.state[step], seen.level[step] if table.shape[1] > 1 else 0, seen.action[step]


def _log_constraints(task: Task) -> float:
    """The logarithm of H|Π|J², which bounds the number of constraints on the true chains."""
    return np.log(float(task.horizon * len(task.policies) * max(task.values.counts) ** 2))


def _log_members(task: Task) -> float:
    """The sum log|F| + log|Π|, where F is the set of chains."""
    return np.log([*task.values.counts, len(task.policies)]).sum()
