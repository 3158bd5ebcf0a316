"""M-LSR on classes whose regression targets are too many to store."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from rsjax import Problem, agents, hypotheses, risk
from rsjax.agents import Context, Task
from rsjax.bellman.distributional import NextCDFs
from rsjax.core.numerics import member
from rsjax.hypotheses.policy_class import step_rules
from rsjax.mdp import TablePolicy, from_outcomes, rollout
from tests.bellman.models import lava
from tests.confidence import pseudocode

pytestmark = pytest.mark.usefixtures("quick_compile")

H, S, A, M = 4, 3, 2, 3
CVAR = risk.CVaR(0.5)


def model(seed):
    """Each pair has two of the S × M outcomes."""
    rng, kernel = np.random.default_rng(seed), np.zeros((S, A, S * M))
    for s, a in np.ndindex(S, A):
        kernel[s, a, [(s + a) * 2, (s + a) * 2 + 2]] = rng.dirichlet([1, 1])
    kernel = kernel.reshape(S, A, S, M)
    s, a, to, r = np.nonzero(kernel)
    return kernel, from_outcomes(s, a, to, kernel[s, a, to, r], r, horizon=H)


@pytest.mark.parametrize("kind", ["offsets", "markov"])
def test_the_targets_that_are_computed_where_they_are_read_are_those_of_the_definition(backend, kind):
    rng, (kernels, mdps) = np.random.default_rng(0), zip(*map(model, (1, 2)), strict=True)
    models = hypotheses.ModelClass.of(mdps)
    # The levels fall off both ends of these tables.
    blocks = (rng.integers(A, size=(2, H, S, 3 if kind == "offsets" else 1), dtype=np.int8),)
    offsets = np.tile(np.int32([0, -1, -2, -2]), (2, 1))
    each = [TablePolicy((blocks[0][i],), offsets[i], A, models.lattice) for i in range(2)]
    policies = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    level, (state, shift) = np.array([0, 0, 1, 5]), np.broadcast_to(np.indices((S, M)).reshape(2, 1, -1), (2, H, S * M))
    wanted = rng.random(state.shape) < 0.8

    found = jax.jit(lambda *read: NextCDFs(None, policies).at(models.mdps, *read))(1, level, state, shift, wanted)
    cdf = pseudocode.cdf_to_go([kernels[1]] * H, step_rules(mdps[1], member(policies, 1)))
    for h, c in np.argwhere(wanted).tolist():
        r = shift[h, c]
        expected = [cdf(h + 1, x - r, state[h, c], level[h] + r) for x in range(models.lattice.size)]
        np.testing.assert_allclose(found[h, c], expected, atol=1e-6)


@pytest.mark.slow
def test_an_episode_on_the_lava_class_needs_little_memory(monkeypatch):
    """Storing its targets would take 226 GB. Only the policies' shapes matter here, so nothing is planned."""
    task = Task.of(Problem(lava(), models=hypotheses.grid_models(lava, {"slip": np.arange(1, 28) / 100})))
    lattice, count, estimator = task.lattice, len(task.models), agents.ModelLSR()
    table = np.zeros((count, task.horizon, task.num_states, lattice.size), np.int8)
    policies = TablePolicy((table,), np.zeros(table.shape[:2], np.int32), task.num_actions, lattice)
    monkeypatch.setattr("rsjax.agents.confidence.models.optimal_plans", lambda *_: SimpleNamespace(policies=policies))

    def episode(context, key):
        seen = rollout(member(context.task.models.mdps, 0), member(context.prepared.cdfs.policies, 0), key)
        return estimator.update(context, estimator.init(context), seen, choice=seen.action[0], radius=1.0)

    context = Context(task, CVAR, estimator.prepare(task, CVAR))
    sizes = jax.jit(episode).lower(context, jax.random.key(0)).compile().memory_analysis()
    assert sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes < 2e8
