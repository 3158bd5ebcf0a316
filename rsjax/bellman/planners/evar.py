"""The planner for entropic value at risk."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from rsjax.bellman.planners.base import Plan
from rsjax.bellman.planners.entropic import EntropicPlanner, optimal_entropic
from rsjax.core import Scalar
from rsjax.mdp import MDP
from rsjax.mdp.reach import return_bounds
from rsjax.risk import EVaR

_MOST_AVERSIONS, _SECTIONS = 512, 38
_GOLDEN = (math.sqrt(5) - 1) / 2


class EVaRPlanner(EntropicPlanner):
    """EVaR is the supremum over aversions a of the entropic risk plus log(tau) / a, so this searches over a."""

    method = "a search over entropic aversions"

    @jax.jit(static_argnames="rounded")
    def plan(self, mdp: MDP, risk: EVaR, *, rounded: bool = True) -> Plan:
        aversion, upper = _search_aversions(mdp, risk.tau, rounded)
        optimum, policy = optimal_entropic(mdp, jnp.where(risk.tau < 1, aversion, 0.0), rounded)
        value = self.score(mdp, policy, risk, rounded=rounded)
        closed = (risk.tau == 1) | (upper <= value + 1e-12 * jnp.abs(optimum))
        return Plan(value, value, jnp.where(closed, value, upper), policy)

    def _from_entropic(self, mdp: MDP, risk: EVaR, entropic: Callable[[Scalar], jax.Array], rounded: bool) -> jax.Array:
        divergence, width = _divergence(risk.tau), _width(mdp, rounded)

        def narrow(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            near, far, best, value = state  # Golden section: `best` lies between the ends, nearer to `near`.
            trial = near + _GOLDEN * (far - near)
            tolerance = jnp.where(index < _SECTIONS, jnp.exp(trial), 1 / _infinite_aversion())
            averse = risk.tau < 1
            found = entropic(averse / tolerance) - averse * tolerance * divergence
            moved, stayed = jnp.array([best, far, trial, found]), jnp.array([trial, near, best, value])
            return tuple(jnp.where((found > value) | ((found == value) & (trial > best)), moved, stayed))

        # The objective is concave in the risk tolerance t = 1 / a, and peaks below `far`. The search covers log t down
        # to the precision of the smallest reward, and its last turn tries t = 0, which is the worst case.
        far = jnp.log(width / jnp.sqrt(8 * divergence))
        span = far - jnp.log(jnp.minimum(width, 1e6 * _smallest(mdp))) + (27 if far.dtype == jnp.float64 else 14)
        peak = jax.lax.fori_loop(0, _SECTIONS + 1, narrow, (far - span / _GOLDEN, far, far - span, far - jnp.inf))[3]
        return jnp.where(jnp.abs(peak) * _infinite_aversion() < 1e7, 0, peak)  # A worst case of 0 leaves noise.


def _search_aversions(mdp: MDP, tau: Scalar, rounded: bool) -> tuple[jax.Array, jax.Array]:
    """The best aversion on a grid that is refined where it matters, and a bound on the optimal EVaR.

    With t = 1 / a, the optimum is the maximum of G(t) = (optimal entropic risk) − t·log(1 / tau). Let the optimal
    policy's own curve, which lies below G, peak in the cell (s, t]. Entropic risk rises with t, so the peak is at most
    G(t) + (t − s)·log(1 / tau). It is also at most G(t) + (t − s)²·v / 2s, where v bounds the variance of aZ under the
    tilted law. With Λ = W / s, Popoviciu's inequality gives v = Λ² / 4. Past the peak the tilted law is within
    log(1 / tau) of the true one in relative entropy, which gives v = Λ·(log(1 / tau) + 1/e) + 4/e².
    """
    divergence, width = _divergence(tau), _width(mdp, rounded)
    enough, smallest = width * (1e-8 if width.dtype == jnp.float64 else 1e-5), _smallest(mdp)

    def objective(tolerance: jax.Array) -> jax.Array:
        return optimal_entropic(mdp, 1 / tolerance, rounded)[0] - tolerance * divergence

    def bounds(left: jax.Array, right: jax.Array, values: jax.Array) -> jax.Array:
        inner = jnp.where(left > 0, left, right)
        spread = width / inner
        variance = jnp.minimum(spread**2 / 4, spread * (divergence + 1 / math.e) + 4 / math.e**2)
        curved = jnp.where(left > 0, (right - left) * ((right - left) / inner) * variance / 2, jnp.inf)
        return values + jnp.where(right > left, jnp.minimum((right - left) * divergence, curved), 0)

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        count, *cells = state
        best = cells[2].max()  # Beside a huge reward, the width says nothing of the accuracy that is needed.
        wide = bounds(*cells).max() > best + jnp.minimum(enough, 1e-3 * jnp.maximum(jnp.abs(best), smallest))
        return (count < 2) | ((tau < 1) & (count < _MOST_AVERSIONS) & wide)

    def refine(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, left, right, values = state
        cell = bounds(left, right, values).argmax()
        cut = jnp.where(left[cell] > 0, jnp.sqrt(left[cell]) * jnp.sqrt(right[cell]), right[cell] / 8)
        splitting = count >= 2  # The first two turns fill in the worst case and the cell that covers every peak.
        cut = jnp.where(splitting, cut, right[count])
        left = jnp.where(splitting, left.at[count].set(left[cell]).at[cell].set(cut), left)
        return count + 1, left, right.at[count].set(cut), values.at[count].set(objective(cut))

    worst_case = jnp.full(_MOST_AVERSIONS, 1 / _infinite_aversion())
    cells = worst_case.at[1].set(0), worst_case.at[1].set(width / jnp.sqrt(8 * divergence)), worst_case - jnp.inf
    start: tuple[jax.Array, ...] = (jnp.zeros((), int), *cells)
    _, left, right, values = jax.lax.while_loop(unfinished, refine, start)
    return 1 / right[values.argmax()], bounds(left, right, values).max()


def _divergence(tau: Scalar) -> jax.Array:
    return -jnp.log(jnp.where(tau < 1, tau, 0.5))


def _infinite_aversion() -> float:
    """An aversion at which entropic risk is the worst case to the last digit."""
    return 1e200 if jnp.result_type(float) == jnp.float64 else 1e25


def _smallest(mdp: MDP) -> jax.Array:
    """The size of the smallest reward that is not 0."""
    return jnp.where((mdp.probability > 0) & (mdp.reward != 0), jnp.abs(mdp.reward), jnp.inf).min()


def _width(mdp: MDP, rounded: bool) -> jax.Array:
    """The width of the range of returns over all policies, or 1 if there is only one return."""
    lowest, highest = return_bounds(mdp, rounded)
    return jnp.where(highest > lowest, highest - lowest, 1.0)
