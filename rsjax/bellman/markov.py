"""Recursions that need no lattice: the mean, entropic risk and EVaR, whose optimal policies are Markov."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.node import Leaf
from rsjax.core.numerics import first_maximum
from rsjax.core.steps import at_step, backward
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policy import action_dtype
from rsjax.risk import Entropic, EVaR, Mean
from rsjax.risk.entropic import certainty_equivalent

MarkovMeasure = Mean | Entropic | EVaR

_MOST_AVERSIONS, _SECTIONS = 512, 38
_GOLDEN = (math.sqrt(5) - 1) / 2


@jax.jit(static_argnames="rounded")
def plan_markov(mdp: MDP, risk: MarkovMeasure, *, rounded: bool) -> tuple[jax.Array, jax.Array, TablePolicy]:
    """The value of a Markov policy, an upper bound on the optimum, and the policy.

    The rewards are the lattice's if `rounded`, else the MDP's own.
    """
    if not isinstance(risk, EVaR):
        value, policy = _optimise(mdp, getattr(risk, "aversion", None), rounded)
        return value, value, policy
    aversion, upper = _search_aversions(mdp, risk.tau, rounded)
    optimum, policy = _optimise(mdp, jnp.where(risk.tau < 1, aversion, 0.0), rounded)
    value = score_markov(mdp, policy, risk, rounded=rounded)
    closed = (risk.tau == 1) | (upper <= value + 1e-12 * jnp.abs(optimum))
    return value, jnp.where(closed, value, upper), policy


@jax.jit(static_argnames="rounded")
def score_markov(mdp: MDP, policy: TablePolicy, risk: MarkovMeasure, *, rounded: bool) -> jax.Array:
    """The value of a Markov policy."""
    table = jnp.concatenate([jnp.asarray(block)[:, :, 0] for block in policy.blocks])
    if not isinstance(risk, EVaR):
        return _follow(mdp, table, getattr(risk, "aversion", None), rounded)
    radius, width = _radius(risk.tau), _width(mdp, rounded)

    def narrow(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        near, far, best, value = state  # Golden section: `best` lies between the ends, nearer to `near`.
        trial = near + _GOLDEN * (far - near)
        tolerance = jnp.where(index < _SECTIONS, jnp.exp(trial), 1 / _infinite_aversion())
        averse = risk.tau < 1
        found = _follow(mdp, table, averse / tolerance, rounded) - averse * tolerance * radius
        moved, stayed = jnp.array([best, far, trial, found]), jnp.array([trial, near, best, value])
        return tuple(jnp.where(found > value, moved, stayed))

    # The objective is concave in the tolerance 1 / a, and peaks below `far`. The last turn tries 0, the worst case.
    far = jnp.log(width / jnp.sqrt(8 * radius))
    span = far - jnp.log(width) + (27 if far.dtype == jnp.float64 else 14)
    peak = jax.lax.fori_loop(0, _SECTIONS + 1, narrow, (far - span / _GOLDEN, far, far - span, far - jnp.inf))[3]
    return jnp.where(jnp.abs(peak) * _infinite_aversion() < 1e7, 0, peak)  # All that is left of a worst case of 0.


def _search_aversions(mdp: MDP, tau: Leaf, rounded: bool) -> tuple[jax.Array, jax.Array]:
    """The best aversion on a grid that is refined where it matters, and a bound on the optimal EVaR.

    With t = 1 / a, the optimum is the maximum of G(t) = (optimal entropic risk) − t·log(1 / tau). Let the optimal
    policy's own curve, which lies below G, peak in the cell (s, t]. Entropic risk rises with t, so the peak is at most
    G(t) + (t − s)·log(1 / tau). It is also at most G(t) + (t − s)²·v / 2s, where v bounds the variance of aZ under the
    tilted law. With Λ = W / s, Popoviciu's inequality gives v = Λ² / 4. Past the peak the tilted law is within
    log(1 / tau) of the true one in relative entropy, which gives v = Λ·(log(1 / tau) + 1/e) + 4/e².
    """
    radius, width = _radius(tau), _width(mdp, rounded)
    enough = width * (1e-8 if width.dtype == jnp.float64 else 1e-5)

    def objective(tolerance: jax.Array) -> jax.Array:
        return _optimise(mdp, 1 / tolerance, rounded)[0] - tolerance * radius

    def bounds(left: jax.Array, right: jax.Array, values: jax.Array) -> jax.Array:
        inner = jnp.where(left > 0, left, right)
        spread = width / inner
        variance = jnp.minimum(spread**2 / 4, spread * (radius + 1 / math.e) + 4 / math.e**2)
        curved = jnp.where(left > 0, (right - left) * ((right - left) / inner) * variance / 2, jnp.inf)
        return values + jnp.where(right > left, jnp.minimum((right - left) * radius, curved), 0)

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        count, *cells = state
        return (count < 2) | ((tau < 1) & (count < _MOST_AVERSIONS) & (bounds(*cells).max() > cells[2].max() + enough))

    def refine(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, left, right, values = state
        cell = bounds(left, right, values).argmax()
        cut = jnp.where(left[cell] > 0, jnp.sqrt(left[cell]) * jnp.sqrt(right[cell]), right[cell] / 8)
        splitting = count >= 2  # The first two turns fill in the worst case and the cell that covers every peak.
        cut = jnp.where(splitting, cut, right[count])
        left = jnp.where(splitting, left.at[count].set(left[cell]).at[cell].set(cut), left)
        return count + 1, left, right.at[count].set(cut), values.at[count].set(objective(cut))

    worst_case = jnp.full(_MOST_AVERSIONS, 1 / _infinite_aversion())
    cells = worst_case.at[1].set(0), worst_case.at[1].set(width / jnp.sqrt(8 * radius)), worst_case - jnp.inf
    start: tuple[jax.Array, ...] = (jnp.zeros((), int), *cells)
    _, left, right, values = jax.lax.while_loop(unfinished, refine, start)
    return 1 / right[values.argmax()], bounds(left, right, values).max()


def _radius(tau: Leaf) -> jax.Array:
    return -jnp.log(jnp.where(tau < 1, tau, 0.5))


def _infinite_aversion() -> float:
    """An aversion at which entropic risk is the worst case to the last digit."""
    return 1e200 if jnp.result_type(float) == jnp.float64 else 1e25


def _width(mdp: MDP, rounded: bool) -> jax.Array:
    """The width of the range of returns over all policies, or 1 if there is only one return."""

    def back(ends: jax.Array, step: Leaf, _: range) -> tuple[jax.Array, None]:
        rewards = _rewards(mdp, step, rounded)
        totals = jnp.stack([-rewards, rewards]) + ends[:, at_step(mdp.next_state, step)]
        return jnp.where(at_step(mdp.probability, step) > 0, totals, -jnp.inf).max((2, 3)), None

    ends = backward(back, jnp.zeros((2, mdp.num_states)), [range(mdp.horizon)])[0]
    width = jnp.where(mdp.start > 0, ends, -jnp.inf).max(1).sum()
    return jnp.where(width > 0, width, 1.0)


def _rewards(mdp: MDP, step: Leaf, rounded: bool) -> jax.Array:
    """The [S, A, O] discounted rewards of a step."""
    if rounded:
        low = jnp.asarray(np.asarray(mdp.lattice.low, np.float64))[step]
        return mdp.lattice.step * (low + at_step(mdp.shift, step))
    return jnp.asarray(mdp.discount ** np.arange(mdp.horizon, dtype=np.float64))[step] * at_step(mdp.reward, step)


def _average(values: jax.Array, probs: jax.Array, aversion: Leaf) -> jax.Array:
    """The entropic risk over the last axis. An aversion of None is the mean, without the exponentials."""
    return (probs * values).sum(-1) if aversion is None else certainty_equivalent(values, probs, aversion)


def _optimise(mdp: MDP, aversion: Leaf, rounded: bool) -> tuple[jax.Array, TablePolicy]:
    def back(values: jax.Array, step: Leaf, _: range) -> tuple[jax.Array, jax.Array]:
        probs = at_step(mdp.probability, step)
        totals = _rewards(mdp, step, rounded) + values[at_step(mdp.next_state, step)]
        q = jnp.where(at_step(mdp.allowed, step), _average(totals, probs, aversion), -jnp.inf)
        sizes = jnp.abs(probs * totals).sum(-1)
        values, actions = first_maximum(q, axis=1, scale=jnp.where(q == q.max(1, keepdims=True), sizes, 0).max(1))
        return values, actions.astype(action_dtype(mdp.num_actions))

    values, (actions,) = backward(back, jnp.zeros(mdp.num_states), [range(mdp.horizon)])
    policy = TablePolicy((actions[:, :, None],), jnp.zeros(mdp.horizon, jnp.int32), mdp.num_actions)
    return _average(values, jnp.asarray(mdp.start), aversion), policy


def _follow(mdp: MDP, table: jax.Array, aversion: Leaf, rounded: bool) -> jax.Array:
    """The entropic risk under [H, S] actions or [H, S, A] probabilities."""

    def back(values: jax.Array, step: Leaf, _: range) -> tuple[jax.Array, None]:
        taken = (jnp.arange(mdp.num_states), table[step]) if table.ndim == 2 else ...
        totals = _rewards(mdp, step, rounded)[taken] + values[at_step(mdp.next_state, step)[taken]]
        q = _average(totals, at_step(mdp.probability, step)[taken], aversion)
        return q if table.ndim == 2 else _average(q, table[step], aversion), None

    values = backward(back, jnp.zeros(mdp.num_states), [range(mdp.horizon)])[0]
    return _average(values, jnp.asarray(mdp.start), aversion)
