"""The policy that is greedy for the static risk of the whole return, and the utilities through which it is.

An optimised certainty equivalent is max over b of b + E[u(Z − b)] by definition. A spectral measure with spectrum φ is
at least a constant plus E[u(Z)] for the u with slope φ(F(t)), whatever the CDF F, and equals that when F is Z's own. So
the learner alternates between the policy and F, while it searches over every shift b of u. It judges each shift by the
measure itself: the bound is loose far from F, and would hold the learner in a local optimum. Even so, the u of a wide F
is too flat for any shift to lead to a careful policy. So half of the ensemble keeps the u of a sure return, which has
the sharpest kink, and the two halves compete.
"""

import math
import warnings
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.neural.experience import cell_of
from rsjax.agents.neural.network import BEFORE_START, REFINEMENT, Architecture, Support
from rsjax.core import Array, Index, InputError, RsjaxWarning, Scalar, is_traced, jit, static
from rsjax.core.checks import check_count, check_number, finite_array
from rsjax.core.numerics import at_step, cumulate, first_maximum
from rsjax.mdp import Policy
from rsjax.mdp.policies.linear import check_index, check_question, likeliest_action
from rsjax.risk import CVaR, Form, Mean, RiskMeasure, SpectralMeasure, form_of
from rsjax.risk.entropic import certainty_equivalent

_LEAST_TAIL = 0.02
_KINKED = 3  # The entries in the table of a utility that is straight on each side of 0.
_LARGEST_UTILITY = 1e30  # An exponential utility overflows float32.
_LEAST_MASS = 1e-4  # A spectrum may be unbounded at 0, where the networks' tails mean nothing.
_REFIT_RATE = 0.02  # Slow, so that the networks learn under the first utility before it is gone.


class NeuralPolicy(Policy):
    """Takes the action with the greatest E[u(reward so far − threshold + Z)], where Z is the reward-to-go.

    The distribution of Z is the mean of the members'. `NeuralDisRL` makes these policies, `rsjax.io.save_policy` stores
    them, and ``policy(step, observation, so_far)`` gives an action.

    Attributes:
        fitted: [members, weights].
        prior: The same for their priors.
        threshold: b.
        utility: u, tabulated and then continued along straight lines. None for the mean and entropic risk, which
            need neither a threshold nor the reward so far: the action has the best certainty equivalent of Z.
        aversion: The aversion of that certainty equivalent, or None.
        epsilon: The probability of a uniformly random action.
        allowed: [T, S, A] in an MDP, else None.
        support: The atoms of Z, as (spacing, first atom in spacings, number of atoms).
        width: The units in a hidden layer.
        bonuses: [H, cells, A], added to the actions' scores while the agent explores. None in a final policy.
        planes: The planes that cut observations into those cells. None where the cells are an MDP's states.
    """

    fitted: Array
    prior: Array
    threshold: Array
    utility: Array | None
    aversion: Scalar | None
    epsilon: Array
    allowed: Array | None
    horizon: int = static()
    num_actions: int = static()
    observation_shape: tuple[int, ...] = static()
    support: tuple[float, int, int] = static()
    width: int = static()
    bonuses: Array | None = None
    planes: Array | None = None

    def __post_init__(self) -> None:
        for name in ("horizon", "num_actions", "width"):
            check_count(name, getattr(self, name))
        check_number("the support's spacing", self.support[0], above=0)
        sizes, members = self._architecture, np.shape(self.fitted)[:1]
        shapes = {
            "fitted": (*members, sizes.num_weights("fitted")),
            "prior": (*members, sizes.num_weights("prior")),
            "threshold": (),
            "epsilon": (),
        }
        if self.utility is None:
            shapes["aversion"] = ()
        else:
            shapes["utility"] = (_KINKED,) if np.shape(self.utility) == (_KINKED,) else sizes.support.surpluses.shape
        if self.bonuses is not None:
            planes = () if self.planes is None else np.shape(self.planes)[:1]
            shapes["bonuses"] = self.horizon, sizes.num_states or 2 ** sum(planes), self.num_actions
            if sizes.num_states is None or self.planes is not None:
                shapes["planes"] = *planes, math.prod(self.observation_shape) + 1
        for name, shape in shapes.items():
            if np.shape(value := getattr(self, name)) != shape:
                raise InputError(f"{name} has shape {np.shape(value)}; one policy of these sizes has {shape}.")
            if not is_traced(value):
                finite_array(name, value)

    def __repr__(self) -> str:
        seen = "state indices" if self.allowed is not None else f"observations of shape {self.observation_shape}"
        return f"NeuralPolicy({self.horizon} steps, {self.num_actions} actions, {seen})"

    def __call__(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The index of the greedy action at `step` (from 0). `so_far` is the sum of the earlier rewards."""
        return likeliest_action(self.action_probs(step, observation, so_far))

    @property
    def _architecture(self) -> Architecture:
        """The sizes of a member."""
        states = None if self.allowed is None else self.allowed.shape[-2]
        support = Support(*self.support)
        return Architecture(self.horizon, self.num_actions, states, self.observation_shape, support, self.width)

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step`."""
        check_question(self, self.observation_shape, step, observation, so_far)
        if self.allowed is not None:
            check_index("observation", observation, self.allowed.shape[-2])
        return _action_probs(self, step, jnp.asarray(observation), so_far)

    def _greedy(self, step: Index, observation: Index, surplus: Scalar) -> tuple[jax.Array, jax.Array]:
        """The best action, and the [N] probabilities of its reward-to-go. `surplus` is the reward so far less b."""
        probs = self._predict(step, observation, surplus, jnp.arange(self.num_actions))
        scores = self._score(probs, surplus)
        if self.bonuses is not None:
            scores += jnp.asarray(self.bonuses)[step, cell_of(self.planes, observation)]
        action = first_maximum(jnp.where(self._exists(step, observation), scores, -jnp.inf), scale=0.0)[1]
        return action, probs[action]

    def _best_threshold(self, risk: RiskMeasure) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The b that maximises b + E[u(return − b)] before the start is drawn, that value, and the distribution.

        For a refitted `risk`, it is the b whose predicted return that rates highest. Only a b below the median of its
        prediction competes: the others are extrapolations, and the best of many is usually just the most mistaken.
        """
        sizes = self._architecture

        def assess(threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
            probs = self._predict(BEFORE_START, sizes.blank_observation(), -threshold, 0)
            if _refitted(form_of(risk)) is None:
                return threshold + self._score(probs, -threshold), probs
            atoms = jnp.asarray(sizes.support.atoms)
            outside = ((probs * (atoms <= threshold)).sum() < _LEAST_TAIL) | ((probs * (atoms < threshold)).sum() > 0.5)
            return (risk.value(atoms, probs) - outside * sizes.support.width).astype(jnp.float32), probs

        thresholds = jnp.zeros(1, jnp.float32) if self.utility is None else jnp.asarray(sizes.support.thresholds[::-1])
        values, probs = jax.vmap(assess)(thresholds)
        value, index = first_maximum(values, scale=0.0)
        return thresholds[index], value, probs[index]

    def _network_input(self, surplus: Scalar) -> Scalar:
        """The surplus as the networks see it: not at all, where the policy does not depend on it."""
        return 0.0 if self.utility is None else surplus

    def _predict(self, step: Index, observation: Index, surplus: Scalar, action: Index) -> jax.Array:
        inputs = step, observation, self._network_input(surplus), action
        logits = jax.vmap(self._architecture.logits, (0, 0, None, None, None, None))(self.fitted, self.prior, *inputs)
        return jax.nn.softmax(logits).mean(0)

    def _score(self, probs: jax.Array, surplus: Scalar) -> jax.Array:
        support = Support(*self.support)
        if self.utility is None:
            return certainty_equivalent(jnp.asarray(support.atoms), probs, jnp.asarray(self.aversion))
        table = jnp.asarray(self.utility)
        position = (jnp.asarray(surplus, jnp.float32) + support.atoms) * (REFINEMENT / support.spacing)
        if len(table) == _KINKED:
            slope = jnp.where(position < 0, table[1] - table[0], table[2] - table[1])
            return (probs * (table[1] + position * slope)).sum(-1)
        position += len(table) // 2
        index = jnp.clip(jnp.floor(position), 0, len(table) - 2)
        left, right = table[index.astype(jnp.int32)], table[index.astype(jnp.int32) + 1]
        return (probs * (left + (position - index) * (right - left))).sum(-1)

    def _exists(self, step: Index, observation: Index) -> jax.Array:
        return jnp.ones(self.num_actions, bool) if self.allowed is None else at_step(self.allowed, step)[observation]


@jit
def _action_probs(policy: NeuralPolicy, step: Index, observation: jax.Array, so_far: Scalar) -> jax.Array:
    action, predicted = policy._greedy(step, observation, so_far - policy.threshold)
    exists, epsilon = policy._exists(step, observation), jnp.asarray(policy.epsilon, float)
    probs = (1 - epsilon) * jax.nn.one_hot(action, policy.num_actions) + epsilon * exists / exists.sum()
    # Neither a broken network nor a question about another problem may pass for a choice.
    foreign = (step >= policy.horizon) | (policy.allowed is not None and observation >= policy.allowed.shape[-2])
    return jnp.where(jnp.isnan(predicted[0]) | foreign, jnp.nan, probs)


def nearest_objective(risk: RiskMeasure) -> RiskMeasure:
    """`risk` if the agent can optimise it. Otherwise, with a warning, the CVaR at its tau, or else the mean."""
    if (form := form_of(risk)).is_oce or form.is_spectral or form.aversion is not None:
        return risk
    substitute = Mean() if form.tau is None else CVaR(form.tau if is_traced(risk) or form.tau > 0 else _LEAST_MASS)
    asked, used = (type(measure).__name__ if is_traced(measure) else measure.spec for measure in (risk, substitute))
    warnings.warn(
        f"NeuralDisRL cannot optimise {asked}, so it optimises {used} and is scored by {asked}. It takes the mean, "
        "CVaR, entropic risk, any OCE and spectral measures.",
        RsjaxWarning,
        stacklevel=3,
    )
    return substitute


def _refitted(form: Form) -> SpectralMeasure | None:
    """The measure if it is spectral and has no fixed utility, else None."""
    return cast(SpectralMeasure, form.risk) if form.is_spectral and not form.is_oce else None


def initial_utilities(form: Form, support: Support, members: int) -> jax.Array | None:
    """[teams, surpluses]: u for each team of members, or None where there is an aversion.

    Member i is in team i modulo the number of teams. Only a refitted measure has two.
    """
    if (spectral := _refitted(form)) is not None:
        sure = spectral_utility(spectral, support, jnp.asarray(support.atoms == 0, jnp.float32))
        return jnp.stack([sure] * min(members, 2))
    if form.aversion is not None:
        return None
    utility = form.payoff(jnp.asarray(support.surpluses), 0)
    return jnp.clip(utility, -_LARGEST_UTILITY, _LARGEST_UTILITY).astype(jnp.float32)[None]


def refit_utilities(form: Form, support: Support, utilities: jax.Array | None, probs: jax.Array) -> jax.Array | None:
    """A refitted measure's first utility, moved towards that of the mean of its team's rows of `probs`."""
    if utilities is None or (spectral := _refitted(form)) is None:
        return utilities
    aim = spectral_utility(spectral, support, probs[:: len(utilities)].mean(0))
    return utilities.at[0].add(_REFIT_RATE * (aim - utilities[0]))


def spectral_utility(risk: SpectralMeasure, support: Support, probs: jax.Array) -> jax.Array:
    """The u with u(0) = 0 and slope φ(F(c + t)) at t, where F is the CDF of `probs` and c is the risk of `probs`."""
    surpluses, atoms = support.surpluses, jnp.asarray(support.atoms)
    middles = risk.value(atoms, probs) + (surpluses[1:] + surpluses[:-1]) / 2
    below = jnp.clip(jnp.floor(middles / support.spacing) - support.first + 1, 0, support.size).astype(jnp.int32)
    slopes = risk.density(jnp.clip(jnp.pad(cumulate(probs), (1, 0)), _LEAST_MASS, 1))[below]
    # Each side is summed outwards from 0, so that a steep lower tail does not cost the rest its precision.
    left, right = jnp.split(slopes * (surpluses[1] - surpluses[0]), 2)
    return jnp.concatenate([-jax.lax.cumsum(left, reverse=True), jnp.zeros(1), jnp.cumsum(right)]).astype(jnp.float32)
