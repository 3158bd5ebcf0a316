"""Generated problems that bring a hypothesis class which contains their truth."""

import math
from typing import Any

import numpy as np

from rsjax.core import check_count, check_number
from rsjax.core.checks import seeded_generator
from rsjax.envs.sampling import check_sizes, random_laws
from rsjax.hypotheses import ModelClass, all_policies, closure_values, low_rank_models
from rsjax.hypotheses.base import check_power, check_size
from rsjax.mdp import Problem, Start, from_arrays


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

    The rewards are the whole numbers below `rewards`. With `known_rewards` every model has the same reward law, as in
    the paper, and only the transitions differ.
    """
    check_sizes(states, actions, rewards, horizon)
    check_size("models", check_count("models", models), 32 * states**2 * actions * rewards, "Use fewer models.")
    _check_discounted(models, states**2 * actions * rewards, horizon, discount)
    generator, pairs = seeded_generator(seed), (states, actions)
    transitions = random_laws(generator, (models, *pairs), states)
    reward_probs = random_laws(generator, (1 if known_rewards else models, *pairs), rewards)
    options: dict[str, Any] = {"horizon": horizon, "start": start, "discount": discount, "resolution": resolution}
    members = (
        from_arrays(kernel, np.arange(rewards), reward_probs=reward_probs[index % len(reward_probs)], **options)
        for index, kernel in enumerate(transitions)
    )
    return _with_truth(ModelClass.of(members), generator)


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
    """A random low-rank class Φ × Ψ with a known reward law, one model of which, drawn at random, is the truth."""
    check_sizes(states, actions, rewards, horizon)
    count = check_count("phis", phis) * check_count("psis", psis)
    check_size("models", count, 32 * states**2 * actions * rewards, "Use fewer phis or psis.")
    _check_discounted(count, states**2 * actions * rewards, horizon, discount)
    generator, dimension = seeded_generator(seed), check_count("dimension", dimension, at_most=states)
    phi = random_laws(generator, (phis, states, actions), dimension)
    psi = random_laws(generator, (psis, dimension), states)
    options: dict[str, Any] = {"horizon": horizon, "start": start, "discount": discount, "resolution": resolution}
    options["reward_probs"] = random_laws(generator, (states, actions), rewards)
    models = low_rank_models(phi, psi, np.arange(rewards), **options)
    return _with_truth(models, generator)


def random_values(
    *, seed: int = 0, models: int = 2, states: int = 2, actions: int = 2, horizon: int = 3, rewards: int = 2
) -> Problem:
    """A tiny random problem with every Markov policy, and the Bellman-complete closure of a few models under them."""
    check_sizes(states, actions, rewards, check_count("horizon", horizon))
    cells, advice = 1 + (horizon - 1) * states, "Use fewer models, states, actions or steps."  # It has one start state.
    check_power("policies", cells * math.log10(actions), advice)
    laws = check_count("models", models)
    # Random laws all differ, unless there is one reward, or one state in which steps may come in any order.
    for step in range(horizon - 2, -1, -1)[: None if states > 1 else 1] if rewards > 1 else ():
        laws *= models * actions**states
        check_size(f"return laws at step {step}", laws, 0, advice)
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
    check_sizes(2, actions, 2, horizon)
    check_size("models", actions, 128 * actions, "Use fewer actions.")
    wins = np.broadcast_to(0.5 + gap * np.eye(actions)[:, None, :, None], (actions, 2, actions, 1))
    paid = np.broadcast_to([0.0, 1.0], (2, actions, 2))
    models = ModelClass.of(from_arrays(np.concatenate([1 - win, win], -1), paid, horizon=horizon) for win in wins)
    return Problem(models[-1], models=models)


def _check_discounted(models: int, outcomes: int, horizon: int, discount: float) -> None:
    """With a discount, each model has a table for every step."""
    check_number("discount", discount, above=0, at_most=1)
    check_size(
        "models", models, 32 * outcomes * check_count("horizon", horizon) * (discount < 1), "Use fewer models or steps."
    )


def _with_truth(models: ModelClass, generator: np.random.Generator) -> Problem:
    return Problem(models[int(generator.integers(len(models)))], models=models)
