"""Greedy play on a value class, which stands in for a listed class of policies Π.

A static measure has no greedy rule of its own. But an OCE is the maximum over b of b + E[u(Z − b)], and once the
threshold b is fixed, the best action at reward so far y is the one that maximises E[u(y + Z − b)].
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman import plan
from rsjax.bellman.distributional import step_back
from rsjax.core import Array, Index, InputError, Node, Scalar, check_memory, is_traced, jit, static
from rsjax.core.numerics import at_step, first_maximum, map_in_batches, once_on_host, running_total, tie_tolerance
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.hypotheses.covers import distinct
from rsjax.mdp import MDP, Lattice, TablePolicy, Task
from rsjax.mdp.policies.base import action_dtype
from rsjax.operators import forward_push
from rsjax.risk import Form, RiskMeasure, form_of
from rsjax.risk.entropic import certainty_equivalent

_OCE_ROUNDS = 3


class GreedyPolicies(Node):
    """The greedy policies of a value class: one for each chain, with the best threshold of its first candidate.

    They are never listed. A decision rule follows from one of the G thresholds and one candidate, and a policy keeps
    its threshold, so the thresholds play the part of a `PolicyClass`'s rules and tails.

    Attributes:
        thresholds: [G], in reward units. A measure that needs none has one.
        threshold_of: The index of the threshold of each candidate of the first step.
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
        form, lattice = greedy_form(risk), known.lattice
        thresholds, threshold_of = np.zeros(1), np.zeros(len(laws[0]), np.int32)
        if form.has_threshold:
            own = _best_thresholds(form, lattice, known.start, known.allowed, laws[0][:, :, 0])
            merged = (own, np.arange(len(own))) if is_traced(own) else np.unique(own, return_inverse=True)
            thresholds, threshold_of = merged[0], merged[1].astype(np.int32)
        levels = lattice.levels if form.aversion is None else [step.shape[2] for step in laws]
        cells = known.num_states * sum(len(step) * levels[h] for h, step in enumerate(laws))
        what = f"the greedy rules of {len(thresholds):,} thresholds"
        check_memory(what, 4.0 * len(thresholds) * cells, "Use a smaller value class.", share=MEMORY_SHARE)
        rules = _rules(form, lattice, known.allowed, tuple(laws), thresholds)
        return cls(thresholds, threshold_of, rules, lattice, known.num_actions)

    def __len__(self) -> int:
        return len(self.thresholds)

    @property
    def rule_of(self) -> tuple[Array, ...]:
        """As in a `PolicyClass`. A tail is a threshold, which names both its rule and the next step's tail."""
        return (np.arange(len(self), dtype=np.int32),) * len(self.rules)

    rest_of = rule_of

    def of_first_laws(self, table: jax.Array) -> jax.Array:
        """From a table [G or 1, J, ...] for the first step, each candidate's entry at its own threshold."""
        return jnp.asarray(table)[self.threshold_of % len(table), jnp.arange(len(self.threshold_of))]

    def policy(self, threshold: Index, chain: Sequence[Index]) -> TablePolicy:
        """The policy that is greedy on the chain's candidate at each step."""
        blocks = (jnp.asarray(rules)[threshold][None, ..., own] for rules, own in zip(self.rules, chain, strict=True))
        return TablePolicy(tuple(blocks), jnp.zeros(len(chain), jnp.int32), self.num_actions, self.lattice)

    def _targets(self, step: int, candidates: Array) -> Iterator[Array]:
        """As in a `PolicyClass`, with a batch for each threshold whose rules are new. It cannot be traced."""
        return (under(candidates, np.moveaxis(rules, -1, 0)) for rules in distinct(np.asarray(self.rules[step]))[0])

    def _under(self, rules: jax.Array, candidates: jax.Array) -> jax.Array:
        """As in a `PolicyClass`, where the rules are the actions [G, J]."""
        return candidates[jnp.arange(len(candidates)), rules]

    def _cdfs_under(self, rules: jax.Array, candidates: jax.Array) -> jax.Array:
        return running_total(self._under(rules, candidates))


def greedy_form(risk: RiskMeasure) -> Form:
    """The form of a measure, which must have a greedy rule."""
    if not (form := form_of(risk)).has_greedy_rule:
        raise InputError(
            f"{type(risk).__name__} has no greedy rule, since no expected utility with one threshold gives its best "
            "action. Use the mean, entropic risk, CVaR, mean-CVaR, VaR, an OCE or an expected utility, or give the "
            "problem a class of policies, such as hypotheses.optimal_policies(models, risk)."
        )
    return form


def under(candidates: Array, actions: Array) -> Array:
    """The distributions [..., A, X] of these actions [...]. Either may have one level for all."""
    xp = jnp if is_traced(candidates, actions) else np
    return xp.take_along_axis(candidates, actions.astype(np.int32)[..., None, None], -2)[..., 0, :]


@once_on_host
@jit(static_argnums=2)
def under_greedy_rule(mdp: MDP, form: Form, step: int, candidates: Array, threshold: Scalar) -> Array:
    """A step's distributions [..., S, levels, A, X], each under its own greedy rule."""
    return under(candidates, _actions(form, mdp.lattice, mdp.allowed, step, candidates, threshold))


@once_on_host
@jax.default_matmul_precision("highest")
def optimal_chain(mdp: MDP, risk: RiskMeasure, probs: Array | None = None) -> list[Array]:
    """The distributions [S, levels, A, X] of the optimal policy that is greedy on them, given that of its return."""
    if not (form := form_of(risk)).has_threshold:
        return _chain(mdp, form, 0.0)
    probs = forward_push(mdp, plan(mdp, risk).policy) if probs is None else probs
    threshold = thresholds_of_returns(form, mdp.lattice, probs[None])[0]
    while not is_traced(chain := _chain(mdp, form, threshold)):
        # Where thresholds tie, a planner may have taken another than the largest, which is the one that is played.
        own = _best_thresholds(form, mdp.lattice, mdp.start, mdp.allowed, chain[0][None, :, 0])[0]
        if own <= threshold + 1e-9 * mdp.lattice.step:
            break
        threshold = own
    return chain


@jit
def _chain(mdp: MDP, form: Form, threshold: Scalar) -> list[Array]:
    chain: list[Array] = []
    following: Array = jnp.ones((mdp.num_states, 1, 1))
    for step in reversed(range(mdp.horizon)):
        chain.insert(0, step_back(mdp, following, step))
        following = under_greedy_rule(mdp, form, step, chain[0], threshold)
    return chain


@once_on_host
@jit(static_argnums=1)
def _rules(form: Form, lattice: Lattice, allowed: Array, laws: Sequence[Array], thresholds: Array) -> tuple[Array, ...]:
    def rules(threshold: jax.Array) -> tuple[jax.Array, ...]:
        steps = (_actions(form, lattice, allowed, h, step, threshold) for h, step in enumerate(laws))
        return tuple(jnp.moveaxis(actions, 0, -1) for actions in steps)

    return jax.lax.map(rules, thresholds)


def _actions(form: Form, lattice: Lattice, allowed: Array, step: int, probs: Array, threshold: Scalar) -> jax.Array:
    """[..., S, levels]: the lowest of the actions that are best under a step's distributions [..., S, levels, A, X]."""
    probs, to_go = jnp.asarray(probs), np.arange(probs.shape[-1])
    if form.aversion is not None:
        payoffs = jnp.asarray(lattice.step * (sum(lattice.low[step:]) + to_go), probs.dtype)
        scores = certainty_equivalent(payoffs, probs, form.aversion)
    else:
        levels = jnp.arange(lattice.levels[step])[:, None]
        payoffs = _payoff(form, jnp.asarray(lattice.atoms), threshold)[levels + to_go][:, None]
        scores = (probs * payoffs).sum(-1)
    scores = jnp.where(at_step(allowed, step)[:, None], scores, -jnp.inf)
    # Rounding is relative to the terms of the best score. A fixed scale would tie a rare loss with none.
    scale = jnp.where(scores == scores.max(-1, keepdims=True), (probs * jnp.abs(payoffs)).sum(-1), 0).max(-1)
    return first_maximum(scores, axis=scores.ndim - 1, scale=scale)[1].astype(action_dtype(probs.shape[-2]))


def _payoff(form: Form, returns: jax.Array, threshold: Scalar) -> jax.Array:
    """`Form.payoff`, kept finite so that 0 times it is 0."""
    payoff, huge = form.payoff(returns, threshold), jnp.finfo(returns.dtype).max / 4
    return jnp.clip(jnp.where(jnp.isnan(payoff), -huge, payoff), -huge, huge)


def thresholds_of_returns(form: Form, lattice: Lattice, probs: Array) -> Array:
    """The best threshold of each of these distributions [J, N] of the whole return."""
    return _best_thresholds(form, lattice, np.ones(1), np.ones((1, 1, 1), bool), probs[:, None, None])


@once_on_host
@jit(static_argnums=1)
def _best_thresholds(form: Form, lattice: Lattice, start: Array, allowed: Array, candidates: Array) -> jax.Array:
    """For each first-step candidate of [J, S, A, N], the largest b at which its greedy rule has the greatest value."""
    atoms = jnp.asarray(lattice.atoms)

    def judge(probs: jax.Array, threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
        def greedy_return(threshold: jax.Array) -> jax.Array:
            return jnp.matmul(start, under(probs, _actions(form, lattice, allowed, 0, probs[:, None], threshold)[:, 0]))

        if form.is_oce and not form.is_spectral:  # Its b need not be a return, so improve the rule and b in turn.
            threshold = jax.lax.fori_loop(
                0, _OCE_ROUNDS, lambda _, b: _peak(form, lattice, greedy_return(b)), threshold
            )
        return threshold, form.at_threshold(threshold, greedy_return(threshold) @ _payoff(form, atoms, threshold))

    def best(probs: jax.Array) -> jax.Array:
        thresholds, values = map_in_batches(functools.partial(judge, probs), (atoms,), probs.size)
        tied = values >= values.max() - tie_tolerance(values.dtype) * (lattice.step + jnp.abs(values.max()))
        return jnp.where(tied, thresholds, atoms[0]).max()

    return map_in_batches(best, (candidates,), candidates[0].size * len(atoms))


def _peak(form: Form, lattice: Lattice, probs: Array) -> jax.Array:
    """The largest maximiser of the concave b + E[u(Z − b)] among the lattice's range."""
    atoms, tolerance = jnp.asarray(lattice.atoms), tie_tolerance(probs.dtype)
    slope = jax.grad(lambda b: b + probs @ form.payoff(jnp.where(probs > 0, atoms - b, 0), 0))

    def narrow(_: Index, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = ends[0] + (ends[1] - ends[0]) * 0.5**0.97  # Off centre, so as to miss the kinks at the returns.
        rising = slope(middle) >= -tolerance
        return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

    peak = jax.lax.fori_loop(0, jnp.finfo(probs.dtype).nmant + 1, narrow, (atoms[0], atoms[-1]))[0]
    nearest = atoms[jnp.abs(atoms - peak).argmin()]  # A peak at a kink must be exact, or actions would not tie there.
    return jnp.where(jnp.abs(peak - nearest) <= tolerance * (lattice.width + jnp.abs(peak)), nearest, peak)
