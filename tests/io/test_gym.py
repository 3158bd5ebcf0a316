import sys

import numpy as np
import pytest

import rsjax
from rsjax import InputError, io, risk
from tests.io.outcomes import best_mean, outcomes, start, terminal

gymnasium = pytest.importorskip("gymnasium")


class Revolving(gymnasium.Env):
    """One state, which every step enters either with termination or without."""

    observation_space, action_space = gymnasium.spaces.Discrete(1, start=5), gymnasium.spaces.Discrete(1)

    def __init__(self):
        self.P = {5: {0: [(0.5, 5, 1, True), (0.5, 5, 1, False)]}}


def test_a_next_state_listed_twice_adds_up_and_the_time_limit_is_the_horizon():
    mdp = rsjax.load("gym:FrozenLake-v1")
    assert outcomes(mdp)[0, 0, 0, 0] == pytest.approx(2 / 3)
    assert (mdp.horizon, start(mdp), terminal(mdp)) == (100, {0: 1}, [5, 7, 11, 12, 15])
    assert best_mean(mdp) == pytest.approx(0.7441903, abs=1e-6)


def test_one_next_state_with_two_rewards_is_two_outcomes():
    found = outcomes(rsjax.load("gym:CliffWalkingSlippery-v1", horizon=5))
    assert found[36, 0, 36, -1] == found[36, 0, 36, -100] == pytest.approx(1 / 3)


def test_nothing_is_paid_after_termination():
    assert best_mean(rsjax.load("gym:CliffWalking-v1", horizon=20)) == -13


def test_a_state_entered_with_and_without_termination():
    mdp = rsjax.load(Revolving(), horizon=3, start=5)
    assert (mdp.labels.states, terminal(mdp), best_mean(mdp)) == ((5, "terminated"), ["terminated"], 1.75)
    assert best_mean(rsjax.load("gym:CliffWalking-v1", horizon=20, start=47)) == -1


def test_the_start_distribution_is_the_environments():
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    mdp = rsjax.load(f"gym:{name}", horizon=2)
    assert (mdp.num_states, len(terminal(mdp)), len(start(mdp))) == (500, 4, 300)
    with pytest.raises(InputError, match="fickle"):
        rsjax.load(f"gym:{name}", params={"fickle_passenger": True})


def test_params_go_to_make():
    mdp = rsjax.load("gym:FrozenLake-v1", params={"desc": ["SFG"], "is_slippery": False, "max_episode_steps": 2})
    assert (mdp.num_states, mdp.horizon, best_mean(mdp)) == (3, 2, 1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("gym:FrozenLake", {}, "Did you mean 'FrozenLake-v1'"),
        ("gym:antigravity:Env-v0", {}, "unknown Gymnasium environment"),
        ("gym:CliffWalking-v1", {}, "no time limit; give a horizon"),
        ("gym:CartPole-v1", {}, "no table of outcomes"),
        ("gym:FrozenLake-v1", {"params": {"slipery": False}}, "slipery"),
        ("gym:FrozenLake-v1", {"params": {"is_slippery": "false"}}, "without quotes"),
        ("gym:FrozenLake-v1", {"start": 16}, "unknown state 16"),
        (Revolving(), {"horizon": 2}, "give a start"),
        (gymnasium.wrappers.TransformReward(Revolving(), abs), {"horizon": 2}, "TransformReward wrapper"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(InputError, match=message):
        rsjax.load(source, **options)


def test_without_gymnasium_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match="pip install"):
        rsjax.load("gym:FrozenLake-v1")


def test_a_saved_cvar_policy_has_its_computed_distribution_in_gymnasiums_own_cliff(tmp_path):
    episodes, tau = 20_000, 0.1
    mdp = rsjax.load("gym:CliffWalkingSlippery-v1", horizon=100)
    solution = rsjax.solve(mdp, risk.CVaR(tau))
    assert solution.value == pytest.approx(-99.7866534, abs=1e-6)
    io.save_policy(tmp_path / "cliff.npz", solution.policy, mdp)

    actor, env = io.Actor(tmp_path / "cliff.npz"), gymnasium.make("CliffWalkingSlippery-v1").unwrapped
    returns = np.zeros(episodes)
    for episode in range(episodes):
        (state, _), terminated = env.reset(seed=None if episode else 0), False
        actor.reset()
        while not (terminated or actor.done):
            state, reward, terminated, _, _ = env.step(actor.act(state))
            actor.observe(reward)
            returns[episode] += reward

    law = solution.distribution
    seen = np.searchsorted(np.sort(returns), law.atoms, side="right") / episodes
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a true law is further off than this once in a thousand times.
    assert np.abs(seen - law.cdf()).max() < np.sqrt(np.log(2 / 0.001) / (2 * episodes))
    assert abs(returns.mean() - solution.mean) < 4 * returns.std() / np.sqrt(episodes)
    shortfall = np.maximum(law.atoms[np.searchsorted(law.cdf(), tau)] - returns, 0) / tau
    played = risk.CVaR(tau)(rsjax.Distribution.from_samples(returns))
    assert abs(played - solution.value) < 4 * shortfall.std() / np.sqrt(episodes)
