"""Neural RS-DisRL-V: Algorithm 2 with an ensemble of networks in place of the version space."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rsjax.agents.neural.experience import TRIES, Novelty, Replay, Transition
from rsjax.agents.neural.network import Architecture, Support
from rsjax.agents.neural.policy import NeuralPolicy, initial_utilities, nearest_objective, refit_utilities
from rsjax.agents.protocol import Agent, Context, Decision, Task, number, option
from rsjax.core import Array, Index, InputError, Node, Scalar, static
from rsjax.core.checks import check_choice, check_count, finite_array
from rsjax.core.numerics import cumulate, random_words
from rsjax.mdp import Trajectory
from rsjax.risk import RiskMeasure, form_of

_ADAM = optax.scale_by_adam()
_COST_OF_SCORING = 4  # Of one (step, state, reward so far, action), in passes of a network over a row of a batch.


class Member(Node):
    """One member of the ensemble, or all of them stacked."""

    weights: jax.Array  # The network that takes the gradient steps.
    averaged: jax.Array  # Its moving average, which gives the targets and the policies.
    prior: jax.Array  # The random prior.
    moments: optax.OptState  # Adam's state.
    threshold: jax.Array  # The threshold b that the member thinks best.
    value: jax.Array  # What it thinks that b is worth.


class State(Node):
    """The ensemble, its data, and each team's tabulated utility (None for the mean and entropic risk)."""

    ensemble: Member
    replay: Replay
    utilities: jax.Array | None
    novelty: Novelty
    played: NeuralPolicy | None = None  # The policy that is being played, unless it changes in every episode.

    def utility(self, member: Index) -> jax.Array | None:
        """The utility that one member maximises."""
        return None if self.utilities is None else self.utilities[member % len(self.utilities)]


class NeuralDisRL(Agent):
    """RS-DisRL-V (Algorithm 2) with neural networks, for problems with or without a table.

    Each member of an ensemble gives the distribution of the reward-to-go from (step, observation, reward so far less a
    threshold b, action), and is fitted to the augmented Bellman target of its own greedy policy. An episode is played
    by the member and threshold that promise the best static risk of the whole return, with a bonus for the actions
    that lead to what has seldom been tried. The paper's regret theorems do not cover this agent: nothing ensures that
    the ensemble holds the truth.

    Attributes:
        estimator: "mle" for cross-entropy, or "lsr" for the squared error of the CDF.
        learning_rate: Adam's step size.
        target_rate: The weight of the newest network in the moving average that gives targets and policies.
        prior_scale: The size of each member's fixed random prior, in logits. 0 turns priors off.
        exploration: In episode k, an action is uniformly random with probability min(1, √(exploration / k)).
        members: The size of the ensemble.
        width: The units in each of a network's two hidden layers.
        atoms: The most atoms in a distribution.
        support: The (lowest, highest) reward-to-go to represent. By default, the problem's whole range.
        batch_size: The transitions of one member's gradient step.
        train_every: The episodes between rounds of training.
        updates: The gradient steps of a round.
        capacity: The latest transitions that are kept. An episode takes at most H + 1.
        bonus: What an untried action at the first step is worth, in widths of the support. 0 turns counts off.
        refresh_every: The episodes for which one policy is played. By default 1 where there is no table, and on an MDP
            as many as make training cost about as much as exact regret.
    """

    needs_table: ClassVar[bool] = False
    block_size: ClassVar[int | None] = 4

    estimator: str = option("mle", check_choice, choices=["mle", "lsr"])
    learning_rate: Scalar = number(3e-3, above=0)
    target_rate: Scalar = number(0.02, above=0, at_most=1)
    prior_scale: Scalar = number(3.0, at_least=0)
    exploration: Scalar = number(16.0, at_least=0)
    members: int = option(10, check_count)
    width: int = option(32, check_count)
    atoms: int = option(51, check_count, at_least=3, at_most=10**6)
    support: Sequence[float] | None = static(default=None)
    batch_size: int = option(32, check_count)
    train_every: int = option(8, check_count)
    updates: int = option(8, check_count)
    capacity: int = option(100_000, check_count)
    bonus: Scalar = number(1.0, at_least=0, kw_only=True)
    refresh_every: int | None = option(None, check_count, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.support is not None:
            bounds = finite_array("support", self.support)
            if bounds.shape != (2,) or not bounds[0] < bounds[1]:
                raise InputError(f"support is {self.support}; give the (lowest, highest) reward-to-go.")
            object.__setattr__(self, "support", tuple(bounds.tolist()))

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        """`risk` itself if it is an OCE or a spectral measure. Otherwise the nearest one, with a warning."""
        return nearest_objective(risk)

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        if self.capacity <= task.horizon:
            raise InputError(f"capacity is {self.capacity}; make it at least {task.horizon + 1}, to hold one episode.")
        return self

    def init(self, context: Context, key: jax.Array) -> State:
        task, support = context.task, self._support(context.task)
        states = task.num_states if task.tabular else None
        sizes = Architecture(task.horizon, task.num_actions, states, task.observation_shape, support, self.width)
        weights, prior = sizes.initial(key, self.members, self.prior_scale)
        zeros = jnp.zeros(self.members, jnp.float32)
        state = State(
            Member(weights, weights, prior, jax.vmap(_ADAM.init)(weights), zeros, zeros),
            Replay.empty(self.capacity, self.members, sizes.blank_observation()),
            initial_utilities(form_of(context.risk), sizes.support, self.members),
            Novelty.empty(task, self._unit(task), jax.random.fold_in(key, 2**31)),
        )
        return state if self._period(context) == 1 else state.replace(played=self._exploring(context, state, 0))

    def plan(self, context: Context, state: State, key: jax.Array) -> Decision:
        """The greedy policy of the most optimistic member with the bonuses, mixed with uniform actions."""
        if state.played is None:
            return Decision(self._exploring(context, state, context.episode))
        return Decision(state.played, repeated=~is_due(context.episode, self._period(context), self.train_every))

    def update(
        self, context: Context, state: State, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> State:
        mask_key, train_key = jax.random.split(key)
        replay, finished = state.replay.add(trajectory, mask_key), context.episode + 1
        ensemble, utilities = jax.lax.cond(
            finished % self.train_every == 0,
            lambda: self._train(context, state.replace(replay=replay), train_key),
            lambda: (state.ensemble, state.utilities),
        )
        after = State(ensemble, replay, utilities, state.novelty.add(trajectory, self._unit(context.task)))
        if state.played is None:
            return after
        due = is_due(finished, self._period(context), self.train_every)
        played = jax.lax.cond(due, lambda: self._exploring(context, after, finished), lambda: state.played)
        return after.replace(played=played)

    def final_policy(self, context: Context, state: State, key: jax.Array) -> NeuralPolicy:
        """The greedy policy of the mean of the members' distributions, with neither optimism nor random actions.

        Where a spectral measure splits the ensemble in two, the mean is over the half that promises more.
        """
        teams = 1 if state.utilities is None else len(state.utilities)

        def propose(team: jax.Array) -> tuple[NeuralPolicy, jax.Array]:
            members = team + teams * jnp.arange(self.members // teams)
            policy = self._policy(context, jax.tree.map(lambda x: x[members], state.ensemble), state.utility(team))
            threshold, value, _ = policy._best_threshold(context.risk)
            return policy.replace(threshold=threshold), value

        policies, values = jax.vmap(propose)(jnp.arange(teams))
        return jax.tree.map(lambda leaf: leaf[values.argmax()], policies)

    def _train(self, context: Context, state: State, key: jax.Array) -> tuple[Member, jax.Array | None]:
        """One round: fit every member, and let each choose its threshold."""

        def train(member: Member, index: jax.Array, draws: jax.Array) -> tuple[Member, jax.Array]:
            utility = state.utility(index)

            def step(member: Member, draws: jax.Array) -> tuple[Member, None]:
                batch, seen = state.replay.sample(draws[:, 1:], index)
                return self._fit(self._alone(context, member, utility), member, batch, seen, draws[:, 0]), None

            member = jax.lax.scan(step, member, draws)[0]
            threshold, value, probs = self._alone(context, member, utility)._best_threshold(context.risk)
            return member.replace(threshold=threshold, value=value), probs

        draws = random_words(key, (self.members, self.updates, self.batch_size, 1 + TRIES))
        ensemble, probs = jax.vmap(train)(state.ensemble, jnp.arange(self.members), draws)
        return ensemble, refit_utilities(form_of(context.risk), self._support(context.task), state.utilities, probs)

    def _fit(self, policy: NeuralPolicy, member: Member, batch: Transition, seen: Array, draws: jax.Array) -> Member:
        """One gradient step of `member` towards the Bellman targets of its own `policy`."""
        sizes = policy._architecture
        surplus = batch.so_far - training_thresholds(draws, sizes.support, member.threshold)
        targets = jax.vmap(bellman_target, (None, 0, 0))(policy, batch, surplus)

        def loss(weights: jax.Array) -> jax.Array:
            def error(one: Transition, surplus: jax.Array, target: jax.Array) -> jax.Array:
                inputs = one.step, one.observation, policy._network_input(surplus), one.action
                return LOSSES[self.estimator](sizes.logits(weights, member.prior, *inputs), target)

            return (seen * jax.vmap(error)(batch, surplus, targets)).mean()

        direction, moments = _ADAM.update(jax.grad(loss)(member.weights), member.moments)
        weights = member.weights - _single(self.learning_rate) * direction
        averaged = optax.incremental_update(weights, member.averaged, _single(self.target_rate))
        return member.replace(weights=weights, averaged=averaged, moments=moments)

    def _exploring(self, context: Context, state: State, finished: Index) -> NeuralPolicy:
        """The policy to play after so many episodes."""
        best = state.ensemble.value.argmax()
        policy = self._alone(context, jax.tree.map(lambda leaf: leaf[best], state.ensemble), state.utility(best))
        epsilon = jnp.minimum(1, jnp.sqrt(jnp.asarray(self.exploration, float) / (finished + 1)))
        return policy.replace(epsilon=epsilon, bonuses=state.novelty.bonuses, planes=state.novelty.planes)

    def _alone(self, context: Context, member: Member, utility: Array | None) -> NeuralPolicy:
        """The greedy policy of one member, at its own threshold."""
        policy = self._policy(context, jax.tree.map(lambda leaf: leaf[None], member), utility)
        return policy.replace(threshold=member.threshold)

    def _policy(self, context: Context, ensemble: Member, utility: Array | None) -> NeuralPolicy:
        task, form = context.task, form_of(context.risk)
        if utility is not None and form.tail is not None:  # It is straight on each side of 0, and needs no look-up.
            utility = utility[len(utility) // 2 - 1 : len(utility) // 2 + 2]
        return NeuralPolicy(
            fitted=ensemble.averaged,
            prior=ensemble.prior,
            threshold=np.zeros((), np.float32),
            utility=utility,
            aversion=None if form.aversion is None else _single(form.aversion),
            epsilon=np.zeros((), np.float32),
            allowed=task.allowed if task.tabular else None,
            horizon=task.horizon,
            num_actions=task.num_actions,
            observation_shape=task.observation_shape,
            support=self._support(task)[:],
            width=self.width,
        )

    def _unit(self, task: Task) -> jax.Array:
        """The bonus of one untried step."""
        return _single(self.bonus) * (self._support(task).width / task.horizon)

    def _period(self, context: Context) -> int:
        transitions = self.members * self.batch_size * self.updates / self.train_every
        markov = form_of(context.risk).aversion is not None
        return self.refresh_every or affordable_period(context.task, markov, transitions)

    def _support(self, task: Task) -> Support:
        if self.support is None:
            return Support.of(task, self.atoms)
        return Support.covering(self.support[0], self.support[1], self.atoms)


def _single(value: Scalar) -> jax.Array:
    return jnp.asarray(value, jnp.float32)


def bellman_target(policy: NeuralPolicy, transition: Transition, surplus: jax.Array) -> jax.Array:
    """The CDF of r + Z_{h+1}(s′, surplus + r, a′), with a′ the greedy action of `policy` there (Definition 5.1).

    `surplus` is the reward so far less the threshold, before this transition.
    """
    support = policy._architecture.support
    step = jnp.minimum(transition.step + 1, policy.horizon - 1)
    probs = policy._greedy(step, transition.next_observation, surplus + transition.reward)[1]
    return support.shift(jnp.where(transition.last, support.atoms >= 0, cumulate(probs)), transition.reward)


def cross_entropy(logits: jax.Array, target_cdf: jax.Array) -> jax.Array:
    """The expected negative log-likelihood of a draw from the target (Algorithm 9)."""
    return -(jnp.diff(target_cdf, prepend=jnp.zeros(1, target_cdf.dtype)) * jax.nn.log_softmax(logits)).sum()


def squared_cdf_error(logits: jax.Array, target_cdf: jax.Array) -> jax.Array:
    """The squared error of Algorithm 8, summed over every atom x."""
    return ((cumulate(jax.nn.softmax(logits)) - target_cdf) ** 2).sum()


LOSSES = {"mle": cross_entropy, "lsr": squared_cdf_error}


def training_thresholds(draws: jax.Array, support: Support, favourite: jax.Array) -> jax.Array:
    """A threshold for each transition, from random words: three in four near `favourite`, the others anywhere.

    The dynamics do not depend on the threshold, so a transition is evidence for all of them.
    """
    uniform = draws.astype(jnp.float32) / 2.0**32
    near = favourite + support.width / 8 * (2 * uniform - 1)
    return jnp.where(draws % 4 == 0, support.atoms[0] + support.width * uniform, near)


def affordable_period(task: Task, markov: bool, transitions: float) -> int:
    """The episodes whose training takes about as long as one exact score, if each fits so many `transitions`.

    On an MDP each new policy is scored exactly, which runs a network on the whole table.
    """
    if not task.tabular:
        return 1
    levels = task.horizon if markov else sum(task.lattice.levels[:-1])
    scoring = _COST_OF_SCORING * levels * task.num_states * task.num_actions
    # A transition takes a pass for each next action, one for its own, and two for the gradient.
    return math.ceil(scoring / (transitions * (task.num_actions + 3)))


def is_due(episodes: Index, period: int, first_round: int) -> jax.Array:
    """Whether the policy changes after so many episodes: at multiples of `period`, and by doubling before the first."""
    early = [first_round << doublings for doublings in range(period.bit_length()) if first_round << doublings < period]
    return (episodes % period == 0) | (jnp.array(early, jnp.int32) == episodes).any()
