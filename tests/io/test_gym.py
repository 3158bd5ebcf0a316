import inspect
import sys

import numpy as np
import pytest

import rsjax
from rsjax import InputError, io, risk
from rsjax.cli.solve import _parameter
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
        ("gym:FrozenLake-v1", {"params": {"is_slippery": "no"}}, "is_slippery is the text 'no'; write true or false"),
        ("gym:FrozenLake-v1", {"start": 16}, "unknown state 16"),
        (Revolving(), {"horizon": 2}, "give a start"),
        (gymnasium.wrappers.TransformReward(Revolving(), abs), {"horizon": 2}, "TransformReward wrapper"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(InputError, match=message):
        rsjax.load(source, **options)


def lake(**options):
    return gymnasium.make("FrozenLake-v1", is_slippery=False, **options)


class Doubled(gymnasium.Wrapper):
    def step(self, action):
        state, reward, *rest = self.env.step(action)
        return state, 2 * reward, *rest


class OwnLimit(gymnasium.wrappers.TimeLimit):
    def __init__(self, env):
        super().__init__(env, 5)


@pytest.mark.parametrize("kind", ["RepeatAction", "NormalizeReward", "Autoreset", Doubled, OwnLimit])
def test_a_wrapper_that_is_not_known_to_be_harmless_is_refused(kind):
    if (wrapper := getattr(gymnasium.wrappers, kind, None) if isinstance(kind, str) else kind) is None:
        pytest.skip(f"this Gymnasium has no {kind}")
    env = gymnasium.wrappers.TimeLimit(wrapper(lake(), *[4] * (kind == "RepeatAction")), 50)
    with pytest.raises(InputError, match=f"its {wrapper.__name__} wrapper"):
        rsjax.load(env)


@pytest.mark.parametrize("method", ["step", "reset"])
def test_an_environment_whose_methods_were_changed_is_refused(method):
    changed = type("Changed", (type(lake().unwrapped),), {method: lambda *_: None})
    with pytest.raises(InputError, match=f"{method} method of Changed, which overrides that of FrozenLakeEnv"):
        rsjax.load(changed(), horizon=3)
    setattr(patched := lake(), method, lambda *_: None)
    with pytest.raises(InputError, match=f"{method} method"):
        rsjax.load(patched)


def test_a_subclass_that_keeps_the_methods_is_read():
    assert best_mean(rsjax.load(type("Plain", (type(lake().unwrapped),), {})(is_slippery=False), horizon=6)) == 1


def test_a_vector_of_environments_is_refused():
    with pytest.raises(InputError, match="vector of environments; pass one"):
        rsjax.load(gymnasium.vector.SyncVectorEnv([lake]))


@pytest.mark.parametrize(("outer", "horizon"), [(500, 100), (7, 7)])
def test_the_least_time_limit_is_the_horizon(outer, horizon):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(lake(), outer))
    assert rsjax.load(env).horizon == horizon


@pytest.mark.parametrize("text", ["[10,0,-0.5]", "(10, 0, -.5)", "10,0,-0.5"])
def test_a_parameter_may_be_a_list(text):
    if "reward_schedule" not in inspect.signature(type(lake().unwrapped)).parameters:
        pytest.skip("this Gymnasium has no reward_schedule")
    params = dict(map(_parameter, [f"reward_schedule={text}", "is_slippery=false"]))
    assert best_mean(rsjax.load("gym:FrozenLake-v1", params=params)) == 10 - 5 * 0.5


def test_without_gymnasium_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match="pip install"):
        rsjax.load("gym:FrozenLake-v1")


@pytest.mark.slow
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
