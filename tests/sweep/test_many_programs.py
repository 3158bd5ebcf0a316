"""Linux allows a process only so many memory mappings, and a compiler that gets no more crashes it."""

import gc
import sys

import jax
import numpy as np
import pytest

import rsjax
from rsjax import agents
from rsjax.core.xla import programs
from rsjax.sweep.play import worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")


def test_a_sweep_of_many_shapes_releases_its_programs_and_gives_the_same_regret(monkeypatch, quick_compile):
    problems = {str(horizon): rsjax.load("riverswim", horizon=horizon) for horizon in range(2, 7)}
    counts, compile_for = [], worker.compile_for

    def counted(*arguments):
        compiled = compile_for(*arguments)
        counts.append(programs._mappings())
        return compiled

    def regret_and_most_mappings_taken(room):
        jax.clear_caches()
        gc.collect()
        counts.clear()
        monkeypatch.setattr(programs, "_kept", before := programs._mappings())
        monkeypatch.setattr(programs, "_most_mappings", lambda: before + room)
        results = rsjax.run(problems, agents.Uniform(), "mean", episodes=3, seeds=2, progress=False)
        return results.cumulative_regret.values, max(counts) - before

    monkeypatch.setattr(worker, "compile_for", counted)
    monkeypatch.setattr(worker, "slots", lambda: jax.devices()[:1])
    monkeypatch.setattr(programs, "_SECONDS_BETWEEN_COUNTS", 0)
    expected, all_programs = regret_and_most_mappings_taken(10**9)
    room = 3 * all_programs // 4
    found, taken = regret_and_most_mappings_taken(room)
    assert taken < room
    np.testing.assert_array_equal(found, expected)
