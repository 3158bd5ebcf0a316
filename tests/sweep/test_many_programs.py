"""Linux allows a process only so many memory mappings, and a compiler that gets no more crashes it."""

import gc
import itertools

import jax
import numpy as np
import pytest

import rsjax
from rsjax import agents
from rsjax.core.xla import compiling


def programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.slow
def test_sweeps_of_many_shapes_release_their_programs_and_leave_the_users_alone(monkeypatch, quick_compile):
    def regret(horizon):
        problem = rsjax.load("riverswim", horizon=horizon)
        return rsjax.run(problem, agents.Uniform(), "mean", episodes=3, seeds=2).cumulative_regret.values

    traces, own = [], jax.jit(lambda x: traces.append(x) or x + 1)
    own(1)
    regret(1)
    before = programs()
    expected = [regret(horizon) for horizon in (2, 3, 4)]
    kept = programs() - before
    monkeypatch.setattr(compiling, "_TRACES", itertools.count(compiling._MOST_TRACES))
    regret(5)
    assert programs() - before < kept * 2 / 3
    monkeypatch.setattr(compiling, "_MOST_TRACES", 2)  # Programs are now released in the middle of a sweep.
    np.testing.assert_array_equal(regret(2), expected[0])
    assert (own(1), len(traces)) == (2, 1)
