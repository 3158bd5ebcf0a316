"""The conditions, theorems and lemmas behind the confidence-set algorithms."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rsjax
from rsjax import agents, bellman, envs, risk
from rsjax.agents import Task
from rsjax.mdp import TablePolicy, from_arrays

DELTA, SEEDS, EPISODES, MEASURE = 0.05, 500, 300, risk.CVaR(0.5)


@functools.cache
def problem_for(kind):
    if kind is agents.RSDisRLV:
        return envs.random_values(seed=2, models=3, horizon=2)
    if kind is agents.RSDisRLLowRank:
        return envs.random_low_rank(phis=3, psis=3, states=3, actions=2, horizon=2, rewards=2)
    return envs.random_models(seed=2, models=12, states=2, horizon=3, rewards=2, known_rewards=False)


def many_runs(problem, agent):
    keys = jax.random.split(jax.random.key(0), SEEDS)
    runs = jax.vmap(lambda key: rsjax.simulate(problem, agent, MEASURE, key, episodes=EPISODES))(keys)
    return jax.tree.map(np.asarray, runs)


FIVE = [
    agents.RSDisRLM("mle"),
    agents.RSDisRLM("lsr"),
    agents.RSDisRLLowRank(),
    agents.RSDisRLV("mle"),
    agents.RSDisRLV("lsr"),
]


@pytest.mark.slow
@pytest.mark.parametrize("agent", FIVE, ids=lambda agent: f"{type(agent).__name__}-{agent.estimator}")
def test_concentration_optimism_and_the_regret_bound(agent):
    problem = problem_for(type(agent))
    constant = MEASURE.lipschitz(problem.mdp.lattice.lowest, problem.mdp.lattice.highest)
    for radius in ("tight", "theory"):
        runs = many_runs(problem, agent.replace(radius=radius, delta=DELTA))
        seen, reference, regret = runs.diagnostics, runs.optimum[0], runs.cumulative_regret
        if isinstance(agent, agents.RSDisRLV):
            reference = max(MEASURE(rsjax.evaluate(problem, policy)) for policy in problem.policies)
            regret = seen["cumulative_class_regret"]
        held = seen["truth_in_set"] == 1
        assert held[:, -1].mean() >= 1 - DELTA
        assert (seen["optimistic_value"][held] >= reference - 1e-5).all()
        gap, error = (np.diff(total, prepend=0) for total in (regret, seen["cumulative_cdf_error"]))
        assert (gap <= constant * error + 1e-4)[held].all()
        assert gap.max() > 0.01
        if radius == "tight":
            assert seen["set_size"][:, -1].mean() < 0.8 * seen["set_size"][0, 0]
    careless = many_runs(problem, agent.replace(radius=0.01, delta=DELTA))
    assert careless.diagnostics["truth_in_set"][:, -1].mean() < 1 - DELTA


def test_named_radii():
    def radius(agent, name):
        task = Task.of(problem_for(type(agent)))
        return agent.replace(radius=name, delta=0.1).resolve(task, MEASURE, 1000).radius

    ln, chains = np.log, 3 * 36  # N = 12 and H = 3; N = 9; |Π| = 8, H = 2 and J = (36, 3).
    expected = [
        (ln(120), 3 * ln(np.e * 3 * 1000 * 120)),
        (2 * ln(360), 8 * ln(2 * 9 * 120) + 4 * ln(4 * 3e6 / 0.1) ** 0.5),
        (ln(90), ln(90)),
        (ln(2 * 8 * 36**2 / 0.1), ln(chains) + ln(8) + ln(2000 / 0.1)),
        (2 * ln(2 * 8 * 36**2 / 0.1), 16 * ln(2e6 / 0.1) + ln(8) + ln(chains)),
    ]
    np.testing.assert_allclose([[radius(agent, name) for name in ("tight", "theory")] for agent in FIVE], expected)


H, S, A, M = 3, 2, 2, 2


def random_pair(seed):
    """Two joint kernels [H, S, A, S, M], their MDPs, and a randomised policy that uses the reward so far."""
    rng = np.random.default_rng(seed)
    kernels = rng.dirichlet(np.ones(S * M), (2, H, S, A)).reshape(2, H, S, A, S, M)
    kernels[0] = (nearness := rng.random()) * kernels[1] + (1 - nearness) * kernels[0]
    distributions = kernels / kernels.sum(-1, keepdims=True)
    mdps = [from_arrays(kernels[i].sum(-1), range(M), reward_probs=distributions[i], horizon=H) for i in range(2)]
    return kernels, mdps, rng.dirichlet(np.ones(A), (H, S, H))


def trajectories(kernel, table):
    """Every trajectory through (s_{H+1}, y_{H+1}): its probability, and the (s, y, a) of each step."""
    for path in itertools.product(itertools.product(range(A), range(S), range(M)), repeat=H):
        probability, state, level, visits = 1.0, 0, 0, []
        for step, (action, following, reward) in enumerate(path):
            probability *= table[step, state, level, action] * kernel[step, state, action, following, reward]
            visits.append((state, level, action))
            state, level = following, level + reward
        yield probability, visits


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_lemmas_d1_and_d2(seed):
    kernels, mdps, table = random_pair(seed)
    first, second = (rsjax.evaluate(mdp, TablePolicy.from_levels(table, mdp.lattice)).cdf() for mdp in mdps)
    paths = list(zip(trajectories(kernels[0], table), trajectories(kernels[1], table), strict=True))
    between_paths = sum(abs(believed - true) for (believed, _), (true, _) in paths)
    gaps = np.abs(kernels[0] - kernels[1]).sum((-2, -1))
    between_steps = sum(true * gaps[h, s, a] for _, (true, visits) in paths for h, (s, _, a) in enumerate(visits))
    assert np.abs(first - second).max() <= between_paths + 1e-12
    assert between_paths <= between_steps + 1e-12
    assert between_steps <= 2 * H * between_paths + 1e-12


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_lemma_f2(seed):
    kernels, (near, mdp), table = random_pair(seed)
    policy, rng = TablePolicy.from_levels(table, mdp.lattice), np.random.default_rng(seed)
    noise = 0.2 * rng.random()
    chain = [
        (1 - noise) * distributions + noise * rng.dirichlet(np.ones(distributions.shape[-1]), distributions.shape[:-1])
        for distributions in bellman.reward_to_go(near, policy)
    ]
    images = [bellman.backup(mdp, h, chain[h + 1], table[h + 1, :, : h + 2]) for h in range(H - 1)]
    pairs = zip(chain, [*images, bellman.backup(mdp, H - 1)], strict=True)
    errors = [np.abs((distributions - image).cumsum(-1)).max(-1) for distributions, image in pairs]
    expected = sum(
        p * errors[h][cell] for p, visits in trajectories(kernels[1], table) for h, cell in enumerate(visits)
    )
    believed = (table[0, 0, 0] @ chain[0][0, 0]).cumsum()
    assert np.abs(believed - rsjax.evaluate(mdp, policy).cdf()).max() <= expected + 1e-12
