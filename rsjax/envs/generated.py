"""Problems that are generated from a seed or from their sizes. Most bring a hypothesis class that holds their truth."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rsjax.core import Array, check_count, check_memory, check_number
from rsjax.core.checks import seeded_generator
from rsjax.hypotheses import (
    ModelClass,
    all_policies,
    closure_values,
    linear_mixture,
    low_rank_models,
    parametric_models,
)
from rsjax.hypotheses.base import check_power, check_size
from rsjax.mdp import MDP, Problem, Start, from_arrays, from_linear, from_outcomes
from rsjax.mdp.model import check_horizon

_BYTES_TO_BUILD, _BYTES_TO_KEEP = 200, 32  # For each outcome of an MDP.
_UNIFORM_SHARE = 1e-6


def random_tabular(*, seed: int = 0, states: int = 5, actions: int = 3, horizon: int = 6, rewards: int = 3) -> MDP:
    """A random MDP: each state and action has its own Dirichlet distributions of the next state and of the reward.

    The rewards are the whole numbers below `rewards`. Instances of one size share their array shapes and lattice.
    """
    _check_sizes(states, actions, rewards, horizon)
    return next(_random_mdps(seeded_generator(seed), (1, states, actions), 1, rewards, horizon=horizon))


def random_linear(
    *, seed: int = 0, states: int = 10, actions: int = 3, horizon: int = 6, rewards: int = 3, dimension: int = 3
) -> Problem:
    """A random linear MDP: each state and action mixes `dimension` latent distributions of next state and of reward.

    The features are the mixing weights, and the rewards are the whole numbers below `rewards`. Instances of one size
    share their array shapes and lattice. A seed gives the same latent rewards whatever the number of states.
    """
    _check_sizes(states, actions, rewards, horizon)
    entries = check_count("dimension", dimension, at_most=10_000) * (states * actions + states + rewards)
    check_memory(f"features and distributions of dimension {dimension:,}", 32 * entries, "Use a lower dimension.")
    generator = seeded_generator(seed)
    pays, moves = _draw(generator, dimension, rewards), _draw(generator, dimension, states)
    return from_linear(_draw(generator, states, actions, dimension), moves, pays, np.arange(rewards), horizon=horizon)


def random_models(
    *,
    seed: int = 0,
    models: int = 64,
    states: int = 4,
    actions: int = 2,
    horizon: int = 5,
    rewards: int = 3,
    known_rewards: bool = True,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """A class of random MDPs, one of which, drawn at random, is the truth.

    The rewards are the whole numbers below `rewards`. With `known_rewards` every model has the same distribution of
    rewards, as in the paper, and only the transitions differ.
    """
    size = _BYTES_TO_KEEP * _check_sizes(states, actions, rewards, check_count("horizon", horizon), discount)
    check_size("models", check_count("models", models), size, "Use fewer models or steps.")
    generator, options = seeded_generator(seed), {"start": start, "discount": discount, "resolution": resolution}
    different = 1 if known_rewards else models
    mdps = _random_mdps(generator, (models, states, actions), different, rewards, horizon=horizon, **options)
    return _with_truth(ModelClass.of(mdps), generator)


def random_low_rank(
    *,
    seed: int = 0,
    phis: int = 8,
    psis: int = 8,
    dimension: int = 2,
    states: int = 6,
    actions: int = 3,
    horizon: int = 4,
    rewards: int = 3,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """A random low-rank class Φ × Ψ with known rewards, one model of which, drawn at random, is the truth."""
    size = _BYTES_TO_KEEP * _check_sizes(states, actions, rewards, check_count("horizon", horizon), discount)
    check_size("models", check_count("phis", phis) * check_count("psis", psis), size, "Use fewer phis, psis or steps.")
    generator, dimension = seeded_generator(seed), check_count("dimension", dimension, at_most=states)
    phi, psi = _draw(generator, phis, states, actions, dimension), _draw(generator, psis, dimension, states)
    pays = _draw(generator, states, actions, rewards)
    options = {"start": start, "discount": discount, "resolution": resolution, "reward_probs": pays}
    return _with_truth(low_rank_models(phi, psi, np.arange(rewards), horizon=horizon, **options), generator)


def random_mixture(
    *,
    seed: int = 0,
    bases: int = 6,
    states: int = 12,
    actions: int = 3,
    horizon: int = 5,
    rewards: int = 3,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """The class of every mixture of some random MDPs. The truth's weights are drawn uniformly from the simplex.

    The rewards are the whole numbers below `rewards`. The bases differ in their transitions and in their rewards.
    """
    size = _BYTES_TO_BUILD * _check_sizes(states, actions, rewards, horizon, discount)
    check_size("bases", check_count("bases", bases), size, "Use fewer bases or states.")
    generator, options = seeded_generator(seed), {"start": start, "discount": discount, "resolution": resolution}
    mdps = _random_mdps(generator, (bases, states, actions), bases, rewards, horizon=horizon, **options)
    models = linear_mixture(list(mdps))
    return Problem(models.model(generator.dirichlet(np.ones(bases))), models=models)


def random_values(
    *, seed: int = 0, models: int = 2, states: int = 2, actions: int = 2, horizon: int = 3, rewards: int = 2
) -> Problem:
    """A tiny random problem with every Markov policy, and the Bellman-complete closure of a few models under them."""
    _check_sizes(states, actions, rewards, check_count("horizon", horizon))
    cells, advice = 1 + (horizon - 1) * states, "Use fewer models, states, actions or steps."  # It has one start state.
    check_power("policies", cells * math.log10(actions), advice)
    candidates = check_count("models", models)
    # Random candidates all differ, unless there is one reward, or one state in which steps may come in any order.
    for step in reversed(range(horizon - 1)):
        if rewards > 1 and (states > 1 or step == horizon - 2):
            candidates *= models * actions**states
            check_size(f"return distributions at step {step}", candidates, 0, advice)
    problem = random_models(
        seed=seed, models=models, states=states, actions=actions, horizon=horizon, rewards=rewards, known_rewards=False
    )
    policies = all_policies(problem, markov=True)
    return problem.replace(policies=policies, values=closure_values(problem.models, policies))


def hidden_arm(*, gap: float = 0.1, actions: int = 2, horizon: int = 2) -> Problem:
    """One action wins 1 with probability ½ + `gap`, the others with ½; each model names another action as the one.

    The state is the last result. The truth is the last model, so an optimist has to rule out all the others. As the
    gap shrinks these are the hardest problems for a given number of episodes.
    """
    check_number("gap", gap, above=0, at_most=0.5)
    _check_sizes(2, actions, 2, horizon)
    check_size("models", actions, 128 * actions, "Use fewer actions.")
    wins = np.broadcast_to(0.5 + gap * np.eye(actions)[:, None, :, None], (actions, 2, actions, 1))
    paid = np.broadcast_to([0.0, 1.0], (2, actions, 2))
    models = ModelClass.of(from_arrays(np.concatenate([1 - win, win], -1), paid, horizon=horizon) for win in wins)
    return Problem(models[-1], models=models)


def queue(
    *,
    capacity: int = 6,
    horizon: int = 12,
    arrival: float = 0.55,
    slow: float = 0.35,
    fast: float = 0.7,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """A queue with a slow and a fast server, and the class of the same queue at any three rates from 0 to 1.

    The state is the number of jobs, which starts at half the `capacity`. At each step the chosen server finishes a
    job with probability `slow` or `fast`, and then one arrives with probability `arrival`. The fast server costs 1 a
    step, and a job that finds the queue full is lost and costs 5.
    """
    check_count("capacity", capacity, at_most=100_000)
    check_count("horizon", check_horizon(horizon))
    rates = {"arrival": arrival, "slow": slow, "fast": fast}
    for name, rate in rates.items():
        check_number(name, rate, at_least=0, at_most=1)
    family = _Queue(capacity, horizon, discount, resolution, capacity // 2 if start is None else start)
    return Problem(family(np.array(list(rates.values()))), models=parametric_models(family, [(0, 1)] * 3))


@dataclasses.dataclass(frozen=True, eq=False)
class _Queue:
    """The family of `queue`."""

    capacity: int
    horizon: int
    discount: float
    resolution: float | None
    start: Start

    def __call__(self, theta: Array) -> MDP:
        jobs, server, served, arrives = np.indices((self.capacity + 1, 2, 2, 2)).reshape(4, -1)
        service, after = _either(server, theta[2], theta[1]), np.maximum(jobs - served, 0) + arrives
        chance = _either(served, service, 1 - service) * _either(arrives, theta[0], 1 - theta[0])
        options = {name: getattr(self, name) for name in ("horizon", "discount", "resolution", "start")}
        outcomes = jobs, server, np.minimum(after, self.capacity), chance, server + 5 * (after > self.capacity)
        return from_outcomes(*outcomes, actions=["slow", "fast"], sense="cost", **options)


def _either(flags: np.ndarray, one: Array, zero: Array) -> Array:
    """`where` by arithmetic, which serves NumPy and JAX alike."""
    return one * (1.0 * flags) + zero * (1.0 - flags)


def _check_sizes(states: int, actions: int, rewards: int, horizon: int, discount: float = 1.0) -> int:
    """Require sizes at which a dense MDP can be built. Gives its outcomes: with a discount, those of every step."""
    check_horizon(horizon)
    check_number("discount", discount, above=0, at_most=1)
    outcomes = check_count("states", states) ** 2 * check_count("actions", actions) * check_count("rewards", rewards)
    what = f"building the {outcomes:,} outcomes of {states:,} states, {actions:,} actions and {rewards:,} rewards"
    check_memory(what, outcomes * _BYTES_TO_BUILD, "Use fewer states.")
    return outcomes * (check_count("horizon", horizon) if discount < 1 else 1)


def _draw(generator: np.random.Generator, *shape: int) -> np.ndarray:
    """Dirichlet(½) distributions on the last axis. No probability is 0, so every instance lists the same outcomes."""
    return (1 - _UNIFORM_SHARE) * generator.dirichlet(np.full(shape[-1], 0.5), shape[:-1]) + _UNIFORM_SHARE / shape[-1]


def _random_mdps(
    generator: np.random.Generator, shape: tuple[int, int, int], different: int, rewards: int, **options: Any
) -> Iterator[MDP]:
    """N random MDPs, for a `shape` (N, S, A), with this many `different` distributions of rewards among them."""
    moves, pays = _draw(generator, *shape, shape[1]), _draw(generator, different, *shape[1:], rewards)
    for index, kernel in enumerate(moves):
        yield from_arrays(kernel, np.arange(rewards), reward_probs=pays[index % different], **options)


def _with_truth(models: ModelClass, generator: np.random.Generator) -> Problem:
    return Problem(models[int(generator.integers(len(models)))], models=models)
