"""`cumulative_width` in results. `test_pseudocode.py` compares each episode's width with the printed equations."""

from unittest import mock

import jax
import numpy as np
import pytest

import rsjax
from rsjax import agents, envs, risk
from rsjax.bellman.distributional import NextCDFs

pytestmark = pytest.mark.usefixtures("quick_compile")

GAP, RADIUS = 0.25, 0.3


def run(out, episodes, seeds):
    learner = agents.RSDisRLM("lsr", RADIUS)
    sizes = {"episodes": episodes, "seeds": seeds, "block_size": 1}
    return rsjax.run(envs.hidden_arm(gap=GAP, horizon=1), learner, "mean", **sizes, record=1, out=out)


@pytest.mark.slow
def test_the_sum_is_recorded_and_is_nan_in_runs_that_began_without_it(tmp_path):
    # Release 0.1.0 differs only in having no width. `tests/release` resumes the files that it wrote.
    with mock.patch.object(agents.ModelLSR, "set_width", agents.ModelEstimator.set_width):
        old = run(tmp_path, 4, 1).load()
    jax.clear_caches()
    assert "cumulative_width" not in old
    assert run(tmp_path, 4, 1).cumulative_width.isnull().all()

    resumed = run(tmp_path, 8, 2).squeeze()
    assert resumed.played_episodes == 4 + 8
    assert resumed.cumulative_width[0].isnull().all()
    np.testing.assert_array_equal(resumed.cumulative_regret[0, :4], old.cumulative_regret.squeeze())
    # The two models differ by the gap at either arm, until one is GAP² × 5 > RADIUS from the other.
    np.testing.assert_allclose(resumed.cumulative_width[1], GAP * np.minimum(np.arange(1, 9), 5))


@pytest.mark.slow
def test_the_width_and_the_update_share_an_episode_s_targets():
    problem, key = envs.hidden_arm(actions=5, horizon=1), jax.random.key(0)
    with (
        mock.patch.object(NextCDFs, "at", autospec=True, side_effect=NextCDFs.at) as targets,
        mock.patch.object(agents.ModelLSR, "set_width", autospec=True, side_effect=agents.ModelLSR.set_width) as width,
    ):
        jax.eval_shape(lambda: rsjax.simulate(problem, agents.RSDisRLM("lsr"), risk.Mean(), key, episodes=1))
    assert targets.call_count == width.call_count > 0


@pytest.mark.slow
def test_a_subclass_with_statistics_of_its_own_and_a_field_named_width_runs_and_records_none():
    class Wrapped(agents.ModelLSR):
        width: float = 2.0

        def init(self, context):
            return (super().init(context),)

        def update(self, context, state, trajectory, **options):
            return (super().update(context, state[0], trajectory, **options),)

        def violation(self, context, state, radius):
            return super().violation(context, state[0], radius)

    results = rsjax.run(envs.hidden_arm(), agents.RSDisRLM(Wrapped()), "mean", episodes=3, seeds=1)
    assert "cumulative_cdf_error" in results
    assert "cumulative_width" not in results
