import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, TooLargeError, bellman, envs, risk


def sample(env, policy, count):
    play = jax.jit(jax.vmap(lambda key: rsjax.mdp.rollout(env, policy, key)))
    return jax.device_get(play(jax.random.split(jax.random.key(0), count)))


@pytest.mark.slow
def test_the_environment_follows_its_equations_and_its_grid_agrees():
    env = envs.trading(horizon=3, persistence=0.6, volatility=2.0, cost=0.2, limit=2)
    mdp, measure = env.discretise(0.1), risk.CVaR(0.7)
    plan = bellman.plan(mdp, measure)
    exact, played = rsjax.evaluate(mdp, plan.policy), sample(env, env.off_grid(plan.policy, 0.1), 100_000)

    price, held = 2.5 * played.observation[..., 0], played.action - 2
    assert price.std(0) == pytest.approx([2.5] * 4, rel=0.01)
    assert (price[:, 1:] - 0.6 * price[:, :-1]).std() == pytest.approx(2.0, rel=0.01)
    np.testing.assert_array_equal(2 * played.observation[:, 1:, 1], held)
    lots = np.abs(np.diff(held, prepend=0, append=0)).sum(1)
    returns = played.so_far[:, -1]
    np.testing.assert_allclose(returns, (held * np.diff(price)).sum(1) - 0.2 * lots, atol=1e-4)
    assert set(held.ravel()) == {-2, -1, 0, 1, 2}
    assert not played.terminated.any()

    assert returns.mean() == pytest.approx(risk.Mean()(exact), abs=0.05)
    assert np.sort(returns)[:70_000].mean() == pytest.approx(plan.value, abs=0.06)


def test_it_is_a_built_in():
    assert rsjax.load("trading", horizon=4, params={"limit": 1}).num_actions == 3


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="persistence is 1"):
        envs.trading(persistence=1)
    with pytest.raises(InputError, match="spacing is 0"):
        envs.trading().discretise(0)
    with pytest.raises(TooLargeError, match="wider spacing"):
        envs.trading().discretise(1e-5)
