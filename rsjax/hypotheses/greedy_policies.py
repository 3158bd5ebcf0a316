"""The policies that act greedily on a value class, which take the place of a listed Π.

A static measure has no greedy rule of its own. But an OCE is the maximum over b of b + E[u(Z − b)], and once the
threshold b is fixed, the best action at reward so far y is the one that maximises E[u(y + Z − b)] under its law.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError, Node, Scalar, check_memory, is_traced, static
from rsjax.core.numerics import at_step, first_maximum, map_in_batches, once_on_host, tie_tolerance
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import MDP, Lattice, TablePolicy, Task
from rsjax.mdp.policies.table import action_dtype
from rsjax.risk import OCE, CVaR, Entropic, ExpectedUtility, Mean, MeanCVaR, RiskMeasure, VaR
from rsjax.risk.entropic import certainty_equivalent

MARKOV = (Mean, Entropic)  # Their greedy rules read neither a threshold nor the reward so far.
WITH_THRESHOLD = (CVaR, MeanCVaR, VaR, OCE)
_OCE_ROUNDS = 3


class GreedyPolicies(Node):
    """The greedy policies of a value class: one for each chain, with the best threshold of the chain's first law.

    They are never listed. A decision rule follows from one of the G thresholds and one law, and a policy keeps its
    threshold, so the thresholds play the part of a `PolicyClass`'s rules and tails.

    Attributes:
        thresholds: [G], in reward units. A measure that needs none has one.
        threshold_of: The index of the threshold of each law of the first step.
        rules: For each step, the greedy actions [G, S, levels, J]. One level serves all if none uses it.
        lattice: The lattice that gives levels their meaning.
        num_actions: A.
    """

    thresholds: Array
    threshold_of: Array
    rules: tuple[Array, ...]
    lattice: Lattice = static()
    num_actions: int = static()

    @classmethod
    @jax.default_matmul_precision("highest")
    def of(cls, known: Task | MDP, laws: Sequence[Array], risk: RiskMeasure) -> Self:
        """The policies for a value class's `laws`. If anything is traced, equal thresholds are not merged."""
        check_greedy(risk)
        lattice, thresholds, threshold_of = known.lattice, np.zeros(1), np.zeros(len(laws[0]), np.int32)
        if isinstance(risk, WITH_THRESHOLD):
            own = best_thresholds(risk, lattice, known.start, known.allowed, laws[0][:, :, 0])
            merged = (own, np.arange(len(own))) if is_traced(own) else np.unique(own, return_inverse=True)
            thresholds, threshold_of = merged[0], merged[1].astype(np.int32)
        cells = sum(len(step) * rule_levels(risk, lattice, h, step) for h, step in enumerate(laws)) * known.num_states
        what = f"the greedy rules of {len(thresholds):,} thresholds"
        check_memory(what, 4.0 * len(thresholds) * cells, "Use a smaller value class.", share=MEMORY_SHARE)
        rules = _rules(risk, lattice, known.allowed, tuple(laws), thresholds)
        return cls(thresholds, threshold_of, rules, lattice, known.num_actions)

    def __len__(self) -> int:
        return len(self.thresholds)

    @property
    def rule_of(self) -> tuple[Array, ...]:
        """As in a `PolicyClass`."""
        return (np.arange(len(self), dtype=np.int32),) * len(self.rules)

    @property
    def rest_of(self) -> tuple[Array, ...]:
        """As in a `PolicyClass`."""
        return self.rule_of

    def of_first_laws(self, table: jax.Array) -> jax.Array:
        """From a table [G, J, ...] for the first step, each law's entry at its own threshold. One row serves all."""
        return jnp.asarray(table)[self.threshold_of % len(table), jnp.arange(len(self.threshold_of))]

    def policy(self, threshold: Index, chain: Sequence[Index]) -> TablePolicy:
        """The policy that is greedy on the chain's law at each step."""
        blocks = (jnp.asarray(rules)[threshold][None, ..., law] for rules, law in zip(self.rules, chain, strict=True))
        return TablePolicy(tuple(blocks), jnp.zeros(len(chain), jnp.int32), self.num_actions, self.lattice)


def check_greedy(risk: RiskMeasure) -> None:
    """Refuse a measure that has no greedy rule."""
    if not isinstance(risk, (*MARKOV, *WITH_THRESHOLD, ExpectedUtility)):
        raise InputError(
            f"{type(risk).__name__} has no greedy rule, since no expected utility with one threshold gives its best "
            "action. Use the mean, entropic risk, CVaR, mean-CVaR, VaR, an OCE or an expected utility, or give the "
            "problem a class of policies, such as hypotheses.optimal_policies(models, risk)."
        )


def rule_levels(risk: RiskMeasure, lattice: Lattice, step: int, laws: Array) -> int:
    """The number of levels in the greedy rules of `laws`."""
    return laws.shape[-3] if isinstance(risk, MARKOV) else lattice.levels[step]


def greedy_actions(risk: Any, lattice: Lattice, allowed: Array, step: int, laws: Array, threshold: Scalar) -> jax.Array:
    """[..., S, levels]: the lowest of the actions that are best under the laws [..., S, levels, A, X] of a step."""
    laws, to_go = jnp.asarray(laws), np.arange(laws.shape[-1])
    if isinstance(risk, MARKOV):
        values = jnp.asarray(lattice.step * (sum(lattice.low[step:]) + to_go), laws.dtype)
        sizes = (laws * jnp.abs(values)).sum(-1)
        scores = certainty_equivalent(values, laws, getattr(risk, "aversion", 0.0))
    else:
        levels = jnp.arange(lattice.levels[step])[:, None]
        utility = _utility(risk, jnp.asarray(lattice.atoms), threshold)[levels + to_go][:, None]
        scores, sizes = (laws * utility).sum(-1), (laws * jnp.abs(utility)).sum(-1)
    scores = jnp.where(at_step(allowed, step)[:, None], scores, -jnp.inf)
    # Rounding is relative to the terms of the best score. A fixed scale would tie a rare loss with none.
    scale = jnp.where(scores == scores.max(-1, keepdims=True), sizes, 0).max(-1)
    return first_maximum(scores, axis=scores.ndim - 1, scale=scale)[1].astype(action_dtype(laws.shape[-2]))


def under(laws: Array, actions: Array) -> Array:
    """The laws [..., A, X] of these actions [...]. Either may have one level for all."""
    take: Any = jnp.take_along_axis if is_traced(laws, actions) else np.take_along_axis
    return take(laws, actions.astype(np.int32)[..., None, None], -2)[..., 0, :]


@once_on_host
@jax.jit(static_argnums=1)
def best_thresholds(risk: Any, lattice: Lattice, start: Array, allowed: Array, laws: Array) -> jax.Array:
    """For each first-step law of [J, S, A, N], the largest b at which its greedy rule has the greatest value."""
    atoms = jnp.asarray(lattice.atoms)

    def judge(law: jax.Array, threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
        def greedy_return(threshold: jax.Array) -> Array:
            return start @ under(law, greedy_actions(risk, lattice, allowed, 0, law[:, None], threshold)[:, 0])

        if isinstance(risk, OCE):  # Its b need not be a return, so climb from each: by the rule and by b in turn.
            threshold = jax.lax.fori_loop(
                0, _OCE_ROUNDS, lambda _, b: _peak(risk, lattice, greedy_return(b)), threshold
            )
        expected = greedy_return(threshold) @ _utility(risk, atoms, threshold)
        if isinstance(risk, VaR):
            return threshold, jnp.where(risk._admits(jnp.negative(expected)), threshold, -jnp.inf)
        return threshold, threshold + expected

    def best(law: jax.Array) -> jax.Array:
        thresholds, values = map_in_batches(functools.partial(judge, law), (atoms,), law.size)
        tied = values >= values.max() - tie_tolerance(values.dtype) * (lattice.step + jnp.abs(values.max()))
        return jnp.where(tied, thresholds, atoms[0]).max()

    return map_in_batches(best, (laws,), laws[0].size * len(atoms))


def _utility(risk: Any, returns: jax.Array, threshold: Scalar) -> jax.Array:
    """The function of the return whose expectation a greedy rule maximises. It is finite, so 0 times it is 0."""
    if isinstance(risk, VaR):
        return jnp.where(returns < threshold, -1.0, 0.0)
    utility, huge = risk.utility(returns - threshold), jnp.finfo(returns.dtype).max / 4
    return jnp.clip(jnp.where(jnp.isnan(utility), -huge, utility), -huge, huge)


def _peak(risk: OCE, lattice: Lattice, probs: Array) -> jax.Array:
    """The largest maximiser of the concave b + E[u(Z − b)] among the lattice's range."""
    atoms, tolerance = jnp.asarray(lattice.atoms), tie_tolerance(probs.dtype)
    slope = jax.grad(lambda b: b + probs @ risk.utility(jnp.where(probs > 0, atoms - b, 0)))

    def narrow(_: Index, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = ends[0] + (ends[1] - ends[0]) * 0.5**0.97  # Off centre, so as to miss the kinks at the returns.
        rising = slope(middle) >= -tolerance
        return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

    peak = jax.lax.fori_loop(0, jnp.finfo(probs.dtype).nmant + 1, narrow, (atoms[0], atoms[-1]))[0]
    nearest = atoms[jnp.abs(atoms - peak).argmin()]  # A peak at a kink must be exact, or actions would not tie there.
    return jnp.where(jnp.abs(peak - nearest) <= tolerance * (lattice.width + jnp.abs(peak)), nearest, peak)


@once_on_host
@jax.jit(static_argnums=1)
def _rules(
    risk: RiskMeasure, lattice: Lattice, allowed: Array, laws: tuple[Array, ...], thresholds: Array
) -> tuple[jax.Array, ...]:
    def rules(threshold: jax.Array) -> tuple[jax.Array, ...]:
        by_law = (greedy_actions(risk, lattice, allowed, h, step, threshold) for h, step in enumerate(laws))
        return tuple(jnp.moveaxis(actions, 0, -1) for actions in by_law)

    return jax.lax.map(rules, thresholds)
