import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsjax
from rsjax import agents, envs, features, risk
from rsjax.agents.uniform import UniformPolicy
from rsjax.mdp import Trajectory, rollout
from rsjax.operators.statistics import history
from tests.features.worlds import Disguised, Drift, polynomials

pytestmark = pytest.mark.usefixtures("quick_compile")


def started(problem, agent, episodes, tau=0.3):
    task, measure = agents.Task.of(problem), agent.objective(risk.CVaR(tau))
    agent = agent.resolve(task, measure, episodes)
    context = agents.Context(task, measure, jax.tree.map(jnp.asarray, agent.prepare(task, measure)))
    return agent, context, agent.init(context, None)


def hidden_state(observation):
    return jnp.round(observation[..., 0]).astype(jnp.int32)


@pytest.mark.parametrize(
    ("agent", "one_hot"),
    [
        (agents.LinearCVaR(bonus=0.1), False),
        (agents.LinearCVaR(bonus=0.3, pooled=True), True),
        (agents.LSVIUCB(bonus=0.5), False),
    ],
    ids=["linear-cvar", "pooled, on tiles", "lsvi-ucb"],
)
@pytest.mark.slow
def test_on_a_block_mdp_every_action_is_that_of_the_tabular_run(agent, one_hot):
    tabular, episodes = envs.zero_mean(horizon=4), 300
    env, table = Disguised(tabular.mdp, 0.45), tabular.features
    phi = features.Tiles([-0.5, -1], [2.5, 1], [3, 1]) if one_hot else lambda o: jnp.asarray(table)[hidden_state(o)]
    with jax.enable_x64(True):
        _, listed, known = started(tabular.replace(features=None) if one_hot else tabular, agent, episodes)
        agent, unlisted, seen = started(rsjax.Problem(env, features=phi), agent, episodes)

        def episode(states, key):
            played = rollout(env, agent.plan(unlisted, states[0], key).policy, key)
            state, shift = hidden_state(played.observation), jnp.round(played.reward).astype(jnp.int32) + 1
            policy = agent.plan(listed, states[1], key).policy
            wanted = jnp.stack([policy.action_probs(h, state[h], played.so_far[h]).argmax() for h in range(4)])
            decoded = played.replace(observation=state, shift=shift)
            states = (
                agent.update(unlisted, states[0], None, played, key),
                agent.update(listed, states[1], None, decoded, key),
            )
            return states, (played.action, wanted)

        taken, wanted = jax.lax.scan(episode, (seen, known), jax.random.split(jax.random.key(0), episodes))[1]
    np.testing.assert_array_equal(taken, wanted)
    assert 0.05 < np.mean(taken) < 0.95


def literal_q(played, phi, shortfall, pooled, beta, regulariser):
    """Q(step, observation) on the grid of y, from the transitions one by one, with ψ = φ ⊗ φ formed in full."""
    grid, horizon = np.arange(-2.5, 1.1, 0.25) if shortfall else np.zeros(1), Drift.horizon
    steps = [(k, h) for k, h in np.ndindex(played.action.shape) if not played.terminated[k, :h].any()]

    def psi(observation):
        return np.array([np.kron(row, row) if shortfall else row for row in phi(observation)])

    def target(k, h, step):
        reward, last = played.reward[k, h], played.terminated[k, h] or step == horizon - 1
        if not shortfall:
            return reward + (np.zeros(1) if last else q[step + 1](played.observation[k, h + 1]).max(0))
        if last:
            return np.maximum(-grid - reward, 0)
        value = np.maximum(q[step + 1](played.observation[k, h + 1]).min(0), 0)
        return np.interp(grid + reward, grid, value) + np.maximum(grid[0] - grid - reward, 0)

    def fit(step):
        used = [(k, h) for k, h in steps if pooled or h == step]
        x = np.array([psi(played.observation[k, h])[played.action[k, h]] for k, h in used])
        inverse = np.linalg.inv(regulariser * np.eye(x.shape[1]) + x.T @ x)
        w = inverse @ x.T @ np.array([target(k, h, step) for k, h in used])

        def at(observation):
            vectors = psi(observation)
            bonus = beta * np.sqrt(np.einsum("ai,ij,aj->a", vectors, inverse, vectors))[:, None]
            return vectors @ w - bonus if shortfall else np.minimum(vectors @ w + bonus, 1.5)

        return at

    q = {}
    for step in reversed(range(horizon)):
        q[step] = fit(step)
    return grid, q


@pytest.mark.parametrize(
    ("learner", "given", "pooled"),
    [
        (agents.LinearCVaR, polynomials, False),
        (agents.LinearCVaR, features.RadialBases(-1, 1, 3), True),
        (agents.LinearCVaR, features.Tiles(-1, 1, 4), False),
        (agents.LSVIUCB, features.Tiles(-1, 1, 3, tilings=2), True),
    ],
    ids=["a function", "radial bases, pooled", "tiles", "lsvi-ucb on two tilings, pooled"],
)
@pytest.mark.slow
def test_real_rewards_and_early_ends_follow_the_pseudocode(learner, given, pooled, monkeypatch):
    monkeypatch.setattr(history, "_CHUNK", 16)  # Several chunks, of which the last overlaps the one before.
    shortfall, asked = learner is agents.LinearCVaR, np.array([[-0.7], [0.1], [0.9]])
    with jax.enable_x64(True):
        agent = learner(bonus=0.4, regulariser=0.5, pooled=pooled)
        agent, context, state = started(rsjax.Problem(Drift(), features=given), agent, 40)

        @jax.jit
        def learn(keys):
            played = jax.vmap(rollout, (None, None, 0))(Drift(), UniformPolicy(2), keys)
            after = jax.lax.scan(lambda s, one: (agent.update(context, s, None, one, None), None), state, played)[0]
            return played, agent.plan(context, after, None).policy

        played, policy = jax.device_get(learn(jax.random.split(jax.random.key(1), 40)))
        points = np.concatenate([played.observation.reshape(-1, 1), asked])
        known = dict(zip(points[:, 0], np.asarray(jax.jit(jax.vmap(given))(points)), strict=True))
        ours = jax.jit(jax.vmap(jax.vmap(type(policy)._q, (None, None, 0, None)), (None, 0, None, None)))
        ours = np.asarray(ours(policy, np.arange(3), asked, 0.1))

    def phi(observation):
        return known[observation[0]] if given is polynomials else np.kron(np.eye(2), known[observation[0]])

    grid, q = literal_q(played, phi, shortfall, pooled, 0.4, 0.5)
    assert played.terminated[:, 0].any()
    for step, position in np.ndindex(3, 3):
        expected = [np.interp(0.1 - policy.threshold, grid, row) for row in q[step](asked[position])]
        np.testing.assert_allclose(ours[step, position] * (1 if shortfall else -1), expected, atol=1e-9)
    if shortfall:
        start = np.mean([np.maximum(q[0](first).min(0), 0) for first in played.observation[:, 0]], 0)
        assert policy.threshold == -grid[np.where(grid >= -1.5, -grid - start / 0.3, -np.inf).argmax()]


@pytest.mark.slow
def test_with_noisy_observations_it_beats_every_markov_policy():
    env = Disguised(envs.history_matters(), 0.7)  # The observations of neighbouring states overlap.
    problem = rsjax.Problem(env, features=features.RadialBases([-1, -1], [3, 1], [4, 2]))
    learners = {"cvar": agents.Replan(agents.LinearCVaR(), 1.2)}
    results = rsjax.run(problem, learners, "cvar:0.1", episodes=1000, seeds=2, record=1000, rollouts=5000)
    assert results.monte_carlo_lower.min() > -3000  # The best Markov policy gets −5000, and the best of all −1000.
    assert results.dropped_transitions.max() == 0


def episode_of(cells, ended_at):
    steps = np.arange(len(cells) - 1)
    return Trajectory(np.array(cells, float)[:, None], 0 * steps, 0.0 * steps, None, steps >= ended_at)


def test_a_history_merges_equal_transitions_and_never_overwrites_one():
    tiles = agents.Task.of(rsjax.Problem(Drift(), features=features.Tiles(0, 100, 100))).features
    add, kept = jax.jit(history.History.add), history.History.empty(tiles, 1, 2000)
    for _ in range(3):
        kept = add(kept, tiles, episode_of([1.2, 2.5, 3.5, 3.5], ended_at=1))
    assert (kept.size[0], kept.count[0, :3].tolist()) == (2, [3, 3, 0])
    kept = history.History.empty(tiles, 1, 4)
    for first in (10, 20, 30):
        kept = add(kept, tiles, episode_of(first + np.arange(4) + 0.5, ended_at=9))
    assert (kept.samples.point[0].tolist(), kept.count[0].tolist(), kept.dropped) == ([10, 11, 12, 20], [1] * 4, 5)
    kept = add(kept, tiles, episode_of([10.5, 11.5, 12.5, 13.5], ended_at=9))  # These would outweigh the dropped ones.
    assert (kept.count[0].tolist(), kept.dropped) == ([1] * 4, 8)


@pytest.mark.slow
def test_a_full_history_warns_and_is_counted():
    problem, agent = rsjax.Problem(Drift(), features=polynomials), agents.LSVIUCB(pooled=True, capacity=10)
    with pytest.warns(rsjax.RsjaxWarning, match="its history is full.*Raise the agent's capacity"):
        run = rsjax.simulate(problem, agent, risk.Mean(), jax.random.key(0), episodes=20)
    assert run.state.history.size[0] == 10
    assert 10 <= run.diagnostics["dropped_transitions"][-1] <= 50


@pytest.mark.slow
def test_memory_does_not_depend_on_the_number_of_states():
    def state_bytes(states):
        env = Disguised(envs.random_tabular(states=states, actions=2, horizon=3), 0.1)
        state = started(rsjax.Problem(env, features=polynomials), agents.LinearCVaR(), 100)[2]
        return sum(leaf.nbytes for leaf in jax.tree.leaves(state))

    assert state_bytes(3) == state_bytes(100)


@pytest.mark.parametrize(
    ("rewards", "returns", "bonus", "resolution"),
    [((1, 1), None, 1, 2**-5), (None, (1000, 1010), 1010, 1), ((-2, -1), (-5, -3), 2, 2**-5)],
)
@pytest.mark.slow
def test_the_defaults_hold_up_where_rewards_lie_to_one_side_of_0(rewards, returns, bonus, resolution):
    env = type("Shifted", (Drift,), {"reward_range": rewards, "return_range": returns, "resolution": None})()
    task = agents.Task.of(rsjax.Problem(env, features=polynomials))
    assert (agents.LSVIUCB().resolve(task, risk.Mean(), 10).bonus, task.resolution) == (bonus, resolution)


def test_a_subclass_keeps_its_own_fields_and_its_derivatives():
    class Own(agents.LSVIUCB):
        share: float = 0.5
        capacity: float = 0.5

    class Tally(agents.Uniform):
        def init(self, context, key):
            return jnp.zeros(())

        def update(self, context, state, decision, trajectory, key):
            return state + trajectory.so_far[-1]

    class Paid(Drift):
        wage: float

        def step(self, key, position, action):
            return position, position, self.wage, jnp.asarray(True)

    assert Own(0.1, 1.0, 0.05, capacity=0.25).capacity == 0.25
    earned = jax.grad(lambda wage: rsjax.simulate(Paid(wage), Tally(), "mean", jax.random.key(0), episodes=5).state)
    assert earned(1.0) == 5


def test_no_factorisation_is_batched_in_a_block_of_runs():
    """Batched ones can deadlock when a program runs on every core."""
    problem = rsjax.Problem(Drift(), features=features.RadialBases(-1, 1, 3))
    agent, context, state = started(problem, agents.LinearCVaR(), 10)
    states = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), state)
    text = jax.jit(jax.vmap(lambda one: agent.plan(context, one, None))).lower(states).as_text()
    operands = re.findall(r"@lapack_\w+\(.* : \(tensor<([\dx]+)f32>", text)
    assert operands
    assert all(shape.count("x") == 2 for shape in operands)
