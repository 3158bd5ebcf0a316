"""The put, mean reversion and the maze: their rules, and their optima on a grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rsjax
from rsjax import InputError, TooLargeError, envs
from rsjax.agents.uniform import UniformPolicy
from rsjax.envs import maze

pytestmark = pytest.mark.usefixtures("quick_compile")


def at_random(env, count):
    play = jax.jit(jax.vmap(lambda key: rsjax.mdp.rollout(env, UniformPolicy(env.num_actions), key)))
    return jax.device_get(play(jax.random.split(jax.random.key(0), count)))


def test_the_published_optima():
    put = envs.american_put()
    values = [put.optimum(spec) for spec in ("cvar:0.2", "cvar:0.6", "cvar:1", "mean")]
    assert values == pytest.approx([0.0466, 0.1502, 0.2593, 0.2593], rel=0.002)
    assert envs.mean_reversion().optimum("mean") == pytest.approx(1.714, rel=0.002)


def test_the_put_follows_its_equations():
    played = at_random(envs.american_put(horizon=3), 20_000)
    log_price = 0.3 * 0.3**0.5 * played.observation[..., 0]
    assert stats.kstest(log_price[:, 1], stats.norm(-0.0345, 0.3 * 0.1**0.5).cdf).pvalue > 0.01
    exercised = np.minimum(np.c_[played.action, np.ones(20_000)].argmax(1), 2)
    payoff = np.maximum(1 - np.exp(log_price[np.arange(20_000), exercised]), 0)
    np.testing.assert_allclose(played.so_far[:, -1], payoff, atol=1e-6)


def test_mean_reversion_follows_its_equations():
    played = at_random(envs.mean_reversion(), 2000)
    price, trade = 1 + played.observation[..., 0], np.linspace(-2, 2, 21)[played.action]
    shocks = price[:, 1:] - 1 - (price[:, :-1] - 1) * np.exp(-0.2)
    assert stats.kstest(shocks.ravel(), stats.norm(0, np.sqrt((1 - np.exp(-0.4)) / 4)).cdf).pvalue > 0.01
    reward, held = -price[:, :-1] * trade - 0.005 * trade**2, trade.sum(1)
    reward[:, -1] += held * price[:, -1] - 0.5 * held**2
    np.testing.assert_allclose(played.reward, reward, atol=1e-4)
    np.testing.assert_allclose(5 * played.observation[:, 1:, 1], trade.cumsum(1), atol=1e-5)
    assert (price[:, 0] == 1).all()


def test_the_best_cvar_of_two_trades_by_quadrature():
    decay, shock, tau = np.exp(-0.2), np.sqrt((1 - np.exp(-0.4)) / 4), 0.8
    trades, gaps = np.linspace(-2, 2, 21), shock * stats.norm.ppf((np.arange(100) + 0.5) / 100)
    b, first, gap, second = np.meshgrid(np.linspace(0, 0.3, 31), trades, gaps, trades, indexing="ij", sparse=True)
    held = first + second
    mean = -gap * second + held * decay * gap - 0.005 * (first**2 + second**2) - 0.01 * held**2
    deviation = shock * abs(held) + 1e-9
    z = (b - mean) / deviation
    shortfall = (deviation * (z * stats.norm.cdf(z) + stats.norm.pdf(z))).min(3).mean(2).min(1)
    best = (b.ravel() - shortfall / tau).max()
    assert envs.mean_reversion(horizon=2, penalty=0.01).optimum(f"cvar:{tau}", 0.1) == pytest.approx(best, abs=5e-4)
    assert envs.mean_reversion(horizon=2, cost=0).optimum("cvar:0.01", 0.4) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("tau", [0.05, 0.5, 1])
def test_the_maze_without_noise_is_a_choice_of_two_ways(tau):
    x, y = np.meshgrid(np.arange(1, 5), np.arange(1, 5), indexing="ij")
    start = np.outer(*[np.array([0.9, 1, 1, 0.1]) / 3] * 2)
    short, long = 17 - (5 - x) - (y - 1) - 2, 17 - abs(x - 2) - (6 - y) - 8
    b = np.arange(-16.0, 300)[:, None, None]
    caught = np.where(b > short, b - short + 8, 8 * np.exp((b - short) / 8))
    shortfall = np.minimum(np.maximum(b - long, 0), 0.8 * np.maximum(b - short, 0) + 0.2 * caught)
    best = (b.ravel() - (start * shortfall).sum((1, 2)) / tau).max()
    found = envs.guarded_maze(horizon=40, noise=0, guard_cost=8).optimum(f"cvar:{tau}", 1)
    assert found == pytest.approx(best, abs=1e-3)


@pytest.mark.slow
def test_the_mazes_grid_moves_as_the_maze_does():
    env, centres = envs.guarded_maze(noise=0.3), np.arange(32) / 4 - 0.375
    points = np.stack(np.meshgrid(centres, centres, indexing="ij"), -1)[maze._at_points(~maze._WALLS, centres)]
    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    for *position, action in [(4.375, 1.375, 1), (2.375, 4.375, 3), (6.125, 1.125, 3), (3.875, 0.625, 1)]:
        state = jnp.int32(0), jnp.array(position), jnp.asarray(False)
        _, (_, reached, entered), reward, ended = step(jax.random.split(jax.random.key(0), 40_000), state, action)
        reached, entered, reward, ended = jax.device_get((reached, entered, reward, ended))
        row = abs(points - position).sum(1).argmin()
        clear, guarded = (part.toarray()[row] for part in maze._moves(centres, maze._MOVES[action], 0.3))
        assert guarded.sum() == pytest.approx(entered.mean(), abs=0.008)
        assert (clear + guarded) @ points == pytest.approx(reached.mean(0), abs=0.02)
        np.testing.assert_array_equal(ended, (reached.round() == (6, 2)).all(1))
        cost = np.where(ended, 16, -1) - reward
        assert not cost[~entered].any()
        assert cost.mean() == pytest.approx(6.4 * entered.mean(), abs=0.3)


@pytest.mark.slow
def test_the_maze_beside_its_published_policies():
    env = envs.guarded_maze()
    assert env.optimum("mean", 1 / 3) == pytest.approx(4.2, abs=0.2)
    assert -6.7 < env.optimum("cvar:0.05", 1 / 3) < 0


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="the mean or of one CVaR"):
        envs.american_put().optimum("var:0.1")
    with pytest.raises(InputError, match="spacing is 2"):
        envs.american_put().optimum("mean", 2)
    with pytest.raises(InputError, match="reversion is 0"):
        envs.mean_reversion(reversion=0)
    for env in (envs.american_put(), envs.mean_reversion(), envs.guarded_maze()):
        with pytest.raises(TooLargeError, match="wider spacing"):
            env.optimum("cvar:0.1", 1e-5)
    assert rsjax.load("guarded-maze", horizon=40, resolution=2).resolution == 2
