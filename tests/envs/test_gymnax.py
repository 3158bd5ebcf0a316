import pickle
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from flax import struct

import rsjax
from rsjax import InputError, agents, envs
from rsjax.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile")


@struct.dataclass
class Params:
    wage: float = 1.0
    max_steps_in_episode: int = 4


class Ladder:
    """Action 1 climbs a rung and pays the wage. Like gymnax before 1.1, it starts again by itself at the top."""

    default_params = Params()

    def __init__(self, top=2):
        self.top = top

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def observation_space(self, params):
        return SimpleNamespace(n=self.top + 1)

    def reset(self, key, params):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, rung, action, params):
        done = rung + action == self.top
        rung = jax.lax.select(done, 0, rung + action)  # This needs 32 bits.
        return rung, rung, params.wage * action, done, {}


class NewLadder(Ladder):
    def step(self, key, rung, action, params):
        *moved, done, _ = super().step(key, rung, action, params)
        return *moved, False, done, {"final_observation": rung + action}


class Climb(rsjax.Policy):
    def action_probs(self, step, observation, so_far):
        return jnp.array([0.0, 1.0])


@pytest.fixture
def stand_in(monkeypatch):
    def make(name, **arguments):
        return Ladder(**arguments), Params()

    monkeypatch.setitem(sys.modules, "gymnax", SimpleNamespace(make=make, registered_envs=["Ladder-v0"]))


@pytest.mark.parametrize(
    ("kind", "rungs", "x64"), [(Ladder, [0, 1, 1, 1, 1], False), (NewLadder, [0, 1, 2, 2, 2], True)]
)
def test_an_episode_stays_ended(kind, rungs, x64):
    env = pickle.loads(pickle.dumps(envs.from_gymnax(kind(), Params(wage=3.0))))
    with jax.enable_x64(x64):
        played = rsjax.mdp.rollout(env, Climb(), jax.random.key(0))
    assert played.reward.tolist() == [3, 3, 0, 0]
    assert played.terminated.tolist() == [False, True, True, True]
    np.testing.assert_array_equal(played.observation, np.eye(3)[rungs])


@pytest.mark.parametrize(
    ("kind", "limit", "ended"), [(Ladder, 2, False), (Ladder, 4, True), (NewLadder, 2, False), (NewLadder, 4, False)]
)
def test_a_time_limit_at_the_horizon_is_no_termination(kind, limit, ended):
    env = envs.from_gymnax(kind(), Params(max_steps_in_episode=limit), horizon=2)
    assert rsjax.mdp.rollout(env, Climb(), jax.random.key(0)).terminated.tolist() == [False, ended]


def test_any_observation_becomes_a_float_vector():
    class Camera(Ladder):
        def observation_space(self, params):
            raise NotImplementedError

        def reset(self, key, params):
            return {"image": np.eye(2, dtype=bool), "time": 7}, 0

    observation = envs.from_gymnax(Camera()).reset(jax.random.key(0))[0]
    assert (observation.tolist(), observation.dtype) == ([1, 0, 0, 1, 7], np.float32)
    assert envs.from_gymnax(Ladder(), observe=lambda rung: rung - 0.5).reset(jax.random.key(0))[0].tolist() == [-0.5]


@pytest.mark.slow
def test_a_stored_sweep_notices_another_argument_of_the_constructor(stand_in, tmp_path):
    def run(episodes, **params):
        env = rsjax.load("gymnax:Ladder-v0", params=params, reward_range=[0, 3], resolution=0.5)
        return rsjax.run(env, agents.Uniform(), "mean", episodes=episodes, seeds=1, record=2, out=tmp_path)

    assert run(2, wage=2).monte_carlo_value.item() == pytest.approx(2 * (2 - 6 / 16), abs=0.15)
    with pytest.raises(InputError, match="a different sweep"):
        run(4, wage=2, top=3)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("gymnax:Lader-v0", {}, "Ladder-v0"),
        ("gymnax:Ladder-v0", {"params": {"wages": 2}}, "parameter of Ladder-v0.*wage"),
        ("gymnax:Ladder-v0", {"params": {"wage": "high"}}, "wage is 'high'"),
        ("gymnax:Ladder-v0", {"params": {"wage": np.nan}}, "wage"),
        ("gymnax:Ladder-v0", {"horizon": 5}, "after 4 steps; raise max_steps_in_episode"),
        ("gymnax:Ladder-v0", {"discount": 0.9}, "leave discount out"),
        ("gymnax:Ladder-v0", {"reward_range": [1, 0]}, "reward_range is"),
        ("gymnax:Ladder-v0", {"resolution": 0}, "resolution is 0"),
        ("riverswim", {"reward_range": [0, 1]}, "only gymnax:ID"),
        (Ladder(), {}, "from_gymnax"),
    ],
)
def test_bad_sources_are_refused(stand_in, source, options, message):
    with pytest.raises(InputError, match=message):
        rsjax.load(source, **options)


def test_bad_environments_are_refused(monkeypatch):
    class Lever(Ladder):
        num_actions = 1

        def action_space(self, params):
            return SimpleNamespace(low=-1, high=1)

    with pytest.raises(InputError, match="needs a Discrete space"):
        envs.from_gymnax(Lever())
    with pytest.raises(InputError, match="give a horizon"):
        envs.from_gymnax(Ladder(), {})
    with pytest.raises(InputError, match="env is a tuple of 2"):
        envs.from_gymnax((Ladder(), Params()))
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(InputError, match="pip install"):
        rsjax.load("gymnax:CartPole-v1")


@pytest.mark.slow
def test_the_real_cartpole_runs_from_a_file(tmp_path):
    pytest.importorskip("gymnax")
    (tmp_path / "cartpole.toml").write_text(
        'episodes = 1\nseeds = 1\nrisk = "mean"\nreference = 200\n'
        '[env]\nsource = "gymnax:CartPole-v1"\nhorizon = 200\nreward_range = [0, 1]\n[env.params]\ngravity = 9.8\n'
        '[agents.random]\nkind = "uniform"\n'
    )
    answer = CliRunner().invoke(main, ["run", str(tmp_path / "cartpole.toml"), "--out", str(tmp_path / "out")])
    assert answer.exit_code == 0, answer.output
    assert "200 (as given)" in answer.output
    # Random play lasts about 22 steps. If the episodes after a reset were counted, the return would be near 200.
    assert rsjax.open_results(tmp_path / "out").monte_carlo_value.item() == pytest.approx(22, abs=2)
