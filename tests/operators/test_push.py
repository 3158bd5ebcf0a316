"""The forms of the forward push, which scores every episode, against the separate NumPy recursion."""

import jax
import numpy as np
import pytest

import rsjax
from rsjax import TablePolicy, bellman, envs
from rsjax.operators.push import Reachable, forward_push, prepare_push
from tests.agents.replay import awkward, rollouts
from tests.operators.problems import slow_but

pytestmark = pytest.mark.usefixtures("quick_compile")

MDPS = {
    "independent": lambda: envs.zero_mean(horizon=3).mdp,
    "independent, scanned": lambda: envs.random_tabular(states=6, horizon=10),
    "joint, unrolled": lambda: awkward(states=3, outcomes=4).mdp,
    "joint, scanned": lambda: awkward(states=9, outcomes=4, horizon=10).mdp,
    "sparse, discounted": lambda: rsjax.load("riverswim", horizon=9, discount=0.8, resolution=0.1),
}


@pytest.mark.parametrize("randomised", [False, True])
@pytest.mark.parametrize("name", slow_but(MDPS, "independent", "joint, scanned", "sparse, discounted"))
def test_evaluation_and_rollouts_agree_with_numpy(name, randomised, backend):
    mdp, generator = MDPS[name](), np.random.default_rng(0)
    weights = generator.uniform(size=(mdp.horizon, mdp.num_states, 4, mdp.num_actions)) * mdp.allowed[:, :, None]
    table = weights / weights.sum(-1, keepdims=True) if randomised else weights.argmax(-1)
    offset = 1 - np.array(mdp.lattice.levels[:-1]) // 2
    policy = TablePolicy((table if randomised else table.astype(np.int8),), offset, mdp.num_actions, mdp.lattice)
    distribution, prepared = rsjax.evaluate(mdp, policy), prepare_push(mdp)
    assert isinstance(prepared, tuple) == name.startswith("independent")
    assert isinstance(prepared, Reachable if backend == "jax" else type(None)) == name.startswith("sparse")
    for form in [prepared, *[None] * isinstance(prepared, Reachable)]:
        np.testing.assert_allclose(jax.jit(forward_push)(mdp, policy, form), distribution.probs, atol=1e-6)
    if name in ("joint, unrolled", "sparse, discounted"):
        played = rollouts(mdp, policy, jax.random.split(jax.random.key(0), 40_000))
        sampled = np.bincount(played.level[:, -1], minlength=mdp.lattice.size) / 40_000
        assert np.abs(sampled.cumsum() - distribution.cdf()).max() < 1.95 / 200  # Kolmogorov's bound at 0.1%.
        np.testing.assert_allclose(played.reward.sum(1), distribution.atoms[played.level[:, -1]], atol=1e-4)


@pytest.mark.slow
def test_a_policy_planned_on_exact_rewards_keeps_them_when_the_mdp_is_rounded():
    mdp = envs.history_matters()
    score = bellman.score(mdp.with_resolution(12_000), rsjax.solve(mdp, "cvar:0.1").policy, "cvar:0.1")
    assert (score.lower, score.upper) == pytest.approx((-1000, -1000))
