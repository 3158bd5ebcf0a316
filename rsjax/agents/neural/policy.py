"""The policy that is greedy for the static risk of the whole return, under the networks' laws."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.neural.counts import cell_of
from rsjax.agents.neural.network import BEFORE_START, Architecture
from rsjax.agents.neural.support import REFINEMENT, Support
from rsjax.core import Array, Index, InputError, Scalar, check_count, check_number, finite_array, is_traced, static
from rsjax.core.numerics import at_step, first_maximum
from rsjax.mdp import Policy
from rsjax.mdp.policies.questions import check_index, check_question, likeliest_action
from rsjax.risk import RiskMeasure
from rsjax.risk.entropic import certainty_equivalent

_LEAST_TAIL = 0.02
KINKED = 3  # The entries in the table of a utility that is straight on each side of 0.


class NeuralPolicy(Policy):
    """Takes the action with the greatest E[u(reward so far − threshold + Z)], where Z is the reward-to-go.

    The law of Z is the mean of the members' laws. `NeuralDisRL` makes these policies, `rsjax.io.save_policy` stores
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
            shapes["utility"] = (KINKED,) if np.shape(self.utility) == (KINKED,) else sizes.support.surpluses.shape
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
        laws = self._laws(step, observation, surplus, jnp.arange(self.num_actions))
        scores = self._score(laws, surplus)
        if self.bonuses is not None:
            scores += jnp.asarray(self.bonuses)[step, cell_of(self.planes, observation)]
        action = first_maximum(jnp.where(self._exists(step, observation), scores, -jnp.inf), scale=0.0)[1]
        return action, laws[action]

    def _best_threshold(self, judge: RiskMeasure | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The b that maximises b + E[u(return − b)] before the start is drawn, that value, and the return's law.

        With a `judge`, the b whose law it rates highest, among those that lie in the lower half of their own law. The
        laws at other thresholds are extrapolations, and the best of many such is usually just the most mistaken.
        """
        sizes = self._architecture

        def assess(threshold: jax.Array) -> tuple[jax.Array, jax.Array]:
            law = self._laws(BEFORE_START, sizes.blank_observation(), -threshold, 0)
            if judge is None:
                return threshold + self._score(law, -threshold), law
            atoms = jnp.asarray(sizes.support.atoms)
            outside = ((law * (atoms <= threshold)).sum() < _LEAST_TAIL) | ((law * (atoms < threshold)).sum() > 0.5)
            return (judge.value(atoms, law) - outside * sizes.support.width).astype(jnp.float32), law

        thresholds = jnp.zeros(1, jnp.float32) if self.utility is None else jnp.asarray(sizes.support.thresholds[::-1])
        values, laws = jax.vmap(assess)(thresholds)
        value, index = first_maximum(values, scale=0.0)
        return thresholds[index], value, laws[index]

    def _network_input(self, surplus: Scalar) -> Scalar:
        """The surplus as the networks see it: not at all, where the policy does not depend on it."""
        return 0.0 if self.utility is None else surplus

    def _laws(self, step: Index, observation: Index, surplus: Scalar, action: Index) -> jax.Array:
        inputs = step, observation, self._network_input(surplus), action
        logits = jax.vmap(self._architecture.logits, (0, 0, None, None, None, None))(self.fitted, self.prior, *inputs)
        return jax.nn.softmax(logits).mean(0)

    def _score(self, laws: jax.Array, surplus: Scalar) -> jax.Array:
        support = Support(*self.support)
        if self.utility is None:
            return certainty_equivalent(jnp.asarray(support.atoms), laws, jnp.asarray(self.aversion))
        table = jnp.asarray(self.utility)
        place = (jnp.asarray(surplus, jnp.float32) + support.atoms) * (REFINEMENT / support.spacing)
        if len(table) == KINKED:
            return (laws * (table[1] + place * jnp.where(place < 0, table[1] - table[0], table[2] - table[1]))).sum(-1)
        place += len(table) // 2
        index = jnp.clip(jnp.floor(place), 0, len(table) - 2)
        left, right = table[index.astype(jnp.int32)], table[index.astype(jnp.int32) + 1]
        return (laws * (left + (place - index) * (right - left))).sum(-1)

    def _exists(self, step: Index, observation: Index) -> jax.Array:
        return jnp.ones(self.num_actions, bool) if self.allowed is None else at_step(self.allowed, step)[observation]


@jax.jit
def _action_probs(policy: NeuralPolicy, step: Index, observation: jax.Array, so_far: Scalar) -> jax.Array:
    action, law = policy._greedy(step, observation, so_far - policy.threshold)
    exists, epsilon = policy._exists(step, observation), jnp.asarray(policy.epsilon, float)
    probs = (1 - epsilon) * jax.nn.one_hot(action, policy.num_actions) + epsilon * exists / exists.sum()
    # Neither a broken network nor a question about another problem may pass for a choice.
    foreign = (step >= policy.horizon) | (policy.allowed is not None and observation >= policy.allowed.shape[-2])
    return jnp.where(jnp.isnan(law[0]) | foreign, jnp.nan, probs)
