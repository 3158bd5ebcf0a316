"""What the neural agent learns, judged by the exact planner."""

import itertools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from experiments.combination_lock import lock
from rsjax import bellman, envs, io, risk
from rsjax.agents import NeuralDisRL
from tests.neural import literal

STORED = Path(__file__).parents[1] / "fixtures" / "neural_policy_v1.npz"
SMALL = NeuralDisRL(members=2, width=16, atoms=13, capacity=4000)


def train(problem, measure, episodes):
    return rsjax.simulate(problem, SMALL, measure, jax.random.key(0), episodes=episodes).policy


def gambles(policy):
    """Whether a policy for `history-matters` gambles after the win, and after the loss."""
    return [bool(policy.action_probs(1, 1, so_far)[1] == 1) for so_far in (5000.0, -5000.0)]


def best_gambles(measure):
    """The same for the best of the four deterministic policies."""

    def value(choices):
        outcomes = [
            (first + second, p * q)
            for (first, p), gamble in zip([(5000, 0.88), (-5000, 0.12)], choices, strict=True)
            for second, q in ([(-10000, 0.25), (20000, 0.75)] if gamble else [(0, 1)])
        ]
        return measure(rsjax.Distribution(*np.transpose(outcomes + [(0, 0)] * (4 - len(outcomes)))))

    return list(max(itertools.product([False, True], repeat=2), key=value))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["mle", "lsr"])
def test_nine_seeds_in_ten_find_the_optimum_that_needs_the_history(estimator, tmp_path):
    mdp, measure, agent = envs.history_matters(), risk.CVaR(0.1), NeuralDisRL(estimator, members=6, capacity=4000)
    options = {"episodes": 600, "record": 100, "seeds": 10, "block_size": 1, "out": tmp_path, "keep_policies": True}
    regret = rsjax.run(mdp, agent, [measure], **options).cumulative_regret.squeeze().mean("seed").values
    policies = [rsjax.sweep.open_policy(tmp_path, seed=seed) for seed in range(10)]
    values = [measure(rsjax.evaluate(mdp, policy)) for policy in policies]
    assert np.isclose(values, -1000).sum() >= 9  # The best Markov policy gets -5000.
    assert 0 < regret[-1] - regret[-2] < regret[0]


@pytest.mark.slow
def test_with_its_default_settings_it_opens_a_ten_step_lock():
    """A short form of experiments/neural_exploration.py. One path of the 1,024 pays, and it pays 1."""
    mdp, measure = lock(10), risk.Mean()
    for seed in range(2):
        policy = rsjax.simulate(mdp, NeuralDisRL(), measure, jax.random.key(seed), episodes=1000).policy
        assert measure(rsjax.evaluate(mdp, policy)) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_it_optimises_a_smooth_optimised_certainty_equivalent():
    measure = risk.OCE(lambda x: 3 * jnp.minimum(x, 0) - jnp.minimum(x, 0) ** 2 / 20_000)
    assert gambles(train(envs.history_matters(), measure, 1000)) == best_gambles(measure) == [False, True]


@pytest.mark.slow
def test_it_optimises_spectral_measures_batched_over_their_level(tmp_path):
    """The alternation promises only a local optimum. At rate 5 some seeds stop at the second-best policy."""
    measures = [risk.ExponentialSpectral(rate) for rate in (1.0, 5.0, 8.0, 12.0)]
    options = {"episodes": 1000, "seeds": 2, "out": tmp_path, "keep_policies": True}
    rsjax.run(envs.history_matters(), NeuralDisRL(members=4, capacity=4000), measures, **options)
    bold, careful = [True, True], [False, True]
    assert [best_gambles(measures[0]), best_gambles(measures[-1])] == [bold, careful]
    for measure, seed in itertools.product(measures, range(2)):
        found = gambles(rsjax.sweep.open_policy(tmp_path, risk=measure.spec, seed=seed))
        assert found in ([bold, careful] if measure is measures[1] else [best_gambles(measure)])


class CashOut(rsjax.Environment):
    """Action 0 pays 2 and terminates; action 1 pays -1 or 3. A terminal observation looks like any other."""

    horizon, num_actions, return_range = 3, 2, (-3.0, 9.0)

    def reset(self, key):
        return jnp.ones(1), ()

    def step(self, key, state, action):
        return jnp.ones(1), (), jnp.where(action == 0, 2.0, 4.0 * jax.random.bernoulli(key) - 1), action == 0


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_termination_ends_the_reward_to_go_under_entropic_risk_in_float64():
    """Were termination ignored, action 0 would be best at every step. Were later steps kept, it would pay 0."""
    with jax.enable_x64(True):
        policies = jax.vmap(lambda aversion: train(CashOut(), risk.Entropic(aversion), 600))(np.array([0.0, 1.0]))
    with pytest.raises(rsjax.InputError, match="batch of policies"):
        policies(0, [1.0], 0.0)
    neutral, averse = (jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], policies) for i in range(2))
    assert [int(neutral(step, [1.0], 0.0)) for step in range(3)] == [1, 1, 0]
    assert int(averse(0, [1.0], 0.0)) == 0
    assert literal.distribution(neutral, 1, [1.0], 0.0, 0) @ literal.atoms_of(neutral) == pytest.approx(2, abs=0.1)


@pytest.mark.slow
def test_it_closes_most_of_the_gap_in_trading():
    """A short form of experiments/neural_trading.py: one seed, half of the members, and a coarser grid."""
    env, measure = envs.trading(), risk.CVaR(0.1)
    mdp = env.discretise(0.2)
    best = bellman.plan(mdp, measure).value
    neutral = measure(rsjax.evaluate(mdp, bellman.plan(mdp, risk.Mean()).policy))
    for action in range(env.num_actions):
        constant = rsjax.TablePolicy.markov(np.full((mdp.horizon, mdp.num_states), action), env.num_actions)
        assert measure(rsjax.evaluate(mdp, constant)) < (neutral + best) / 2
    options = {"episodes": 4000, "record": 4000, "seeds": 1, "block_size": 1, "rollouts": 20_000}
    results = rsjax.run(env, NeuralDisRL(members=5), [measure], **options)
    assert results.monte_carlo_value.item() >= neutral + 0.8 * (best - neutral)
    assert results.monte_carlo_lower.item() <= best


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_a_stored_policy_acts_as_it_did_and_survives_saving_in_a_fresh_process(tmp_path):
    """The file holds NeuralDisRL(members=2, width=8, atoms=15) after 3,000 episodes of `trading` at CVaR 0.1."""
    policy, rng = io.load_policy(STORED, envs.trading()), np.random.default_rng(0)
    assert int(policy(0, [-1.5, 0.0], 0.0)) > 2 > int(policy(0, [1.5, 0.0], 0.0))  # It buys low and sells high.
    cases = [(step, rng.normal(size=2).tolist(), rng.normal()) for step in range(10)]
    expected = [literal.least_shortfall(policy, step, seen, so_far - policy.threshold) for step, seen, so_far in cases]
    io.save_policy(tmp_path / "again.npz", policy)
    code = f"from rsjax import io; p = io.load_policy('again.npz'); print([int(p(*case)) for case in {cases}])"
    fresh = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert fresh.stdout.strip() == str(expected)
    assert io.Actor(STORED).act(cases[0][1]) == literal.least_shortfall(policy, 0, cases[0][1], -policy.threshold)
