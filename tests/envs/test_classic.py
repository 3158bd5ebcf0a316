import math

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, TooLargeError, envs, risk
from rsjax.mdp.problem import as_mdp
from tests.io.outcomes import best_mean, outcomes, start, terminal

FOR_LEARNING = [
    "riverswim",
    "machine-replacement",
    "gamblers-ruin",
    "inventory",
    "history-matters",
    "liang-luo",
    "random-tabular",
    "random-linear",
]


@pytest.mark.parametrize("name", FOR_LEARNING)
def test_default_sizes_suit_learning(name):
    lattice = as_mdp(rsjax.load(name)).lattice
    assert lattice.exact
    assert lattice.size <= 101


def test_riverswim_rewards_the_swim_upstream():
    assert best_mean(envs.riverswim()) > 20 == pytest.approx(best_mean(envs.riverswim(large=0)))
    assert best_mean(envs.riverswim(states=2, horizon=2)) == pytest.approx(0.6 * 5 + 0.4 * 1)


def test_machine_replacement():
    found = outcomes(envs.machine_replacement())
    assert (found[2, "run", 0, -8], found[2, "run", 3, 0], found[2, "replace", 0, -2]) == (0.1, 0.45, 1)
    assert best_mean(envs.machine_replacement(horizon=2)) == pytest.approx(0.5 * 0.05 * -8)


def test_gamblers_ruin():
    mdp = envs.gamblers_ruin(target=4, horizon=150)
    assert (start(mdp), terminal(mdp)) == ({2: 1}, [0, 4])
    # With a favourable coin the least stake is best, and it reaches the target with the classical probability.
    odds = 0.4 / 0.6
    assert best_mean(mdp) == pytest.approx(4 * (1 - odds**2) / (1 - odds**4) - 2)
    assert best_mean(envs.gamblers_ruin(win=0.4)) == 0


def test_one_step_of_inventory_is_the_newsvendor():
    probs = [math.comb(3, wanted) / 8 for wanted in range(4)]
    profits = [sum(p * (3 * min(d, q) - q - max(q - d, 0)) for d, p in enumerate(probs)) for q in range(4)]
    assert best_mean(envs.inventory(horizon=1)) == pytest.approx(max(profits))


@pytest.mark.slow
def test_the_betting_game_has_its_published_rules():
    mdp = envs.betting_game()
    assert best_mean(mdp) == pytest.approx(-58.3813535, abs=1e-6)
    assert rsjax.solve(mdp, risk.CVaR(0.2)).value == pytest.approx(-91.3375837, abs=1e-6)


def test_history_matters():
    mdp = envs.history_matters()
    markov = [rsjax.io.markov_policy(mdp, {"choice": action}) for action in ("hold", "gamble")]
    assert max(risk.CVaR(0.1)(rsjax.evaluate(mdp, policy)) for policy in markov) == pytest.approx(-5000)
    assert rsjax.solve(mdp, risk.CVaR(0.1)).value == pytest.approx(-1000)


def test_liang_luo():
    found = outcomes(envs.liang_luo())
    assert (found[0, 4, 1, 0], found[1, 5, 5, 1], found[5, 5, 2, 0.4]) == (0.5, 0.999, 0.00025)
    assert best_mean(envs.liang_luo()) == pytest.approx(4 * 0.5)


@pytest.mark.parametrize("generator", [envs.random_tabular, envs.random_linear])
def test_random_instances_differ_by_seed_and_share_one_structure(generator):
    instances = [generator(seed=seed, states=4, actions=2, horizon=3, rewards=5) for seed in [*range(20), 0]]
    assert len({jax.tree.structure(instance) for instance in instances}) == 1
    assert {as_mdp(instance).probability.shape for instance in instances} == {(1, 4, 2, 20)}
    assert len({as_mdp(instance).probability.tobytes() for instance in instances}) == 20
    with pytest.raises(InputError, match="seed is -1"):
        generator(seed=-1)
    with pytest.raises(TooLargeError, match="fewer states"):
        generator(states=10**6)


def test_a_random_linear_mdp_is_linear_in_its_features():
    problem = envs.random_linear(states=8, dimension=2)
    joint = problem.mdp.probability.reshape(24, 8, 3)
    features = problem.features.reshape(24, 2)
    for marginal in (joint.sum(1), joint.sum(2)):
        np.testing.assert_allclose(features @ np.linalg.lstsq(features, marginal)[0], marginal, atol=1e-12)
