"""The reference of a problem with no table, from a sweep to its tables and plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import rsjax
from rsjax import InputError, agents, analysis, envs
from rsjax.analysis.reports import describe
from rsjax.sweep.arguments import SweepRequest

PUT = envs.american_put()


def found(problems, risks, reference=None):
    optima, sources = SweepRequest(problems, agents.Uniform(), risks, 1, 1, reference=reference).references()
    return optima.round(3).tolist(), sources.tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_the_gap_is_recorded_and_shown_and_its_reference_can_change(tmp_path):
    def run(**options):
        return rsjax.run(PUT, agents.Uniform(), "mean", episodes=2, seeds=2, out=tmp_path, **options)

    results = run()
    assert (results.optimum.item(), results.optimum_source.item()) == (pytest.approx(0.2593, abs=1e-4), "grid")
    np.testing.assert_allclose(results.monte_carlo_gap, 0.2593 - results.monte_carlo_value, atol=1e-4)
    assert analysis.summary(results)["mean"].item() == pytest.approx(results.monte_carlo_gap[..., -1].mean())
    assert all(words in describe(results) for words in ("0.2593 (from a grid)", "not cumulative regret"))

    one = results.sel(seed=1)
    lower, upper = one.monte_carlo_lower.values.ravel(), one.monte_carlo_upper.values.ravel()
    gap, value = (analysis.summary(one, variable=name).iloc[0] for name in (None, "monte_carlo_value"))
    assert (value.low, value.high) == (lower[-1], upper[-1])
    assert (gap.low, gap.high) == pytest.approx((0.2593 - upper[-1], 0.2593 - lower[-1]), abs=1e-4)
    (ax,) = rsjax.plot.regret(one)
    plt.close(ax.figure)
    assert "optimum 0.2593, from a grid" in ax.get_title()
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(0.2593 - lower.min(), abs=1e-4)

    given, without = run(reference=1), run(reference=False)
    np.testing.assert_array_equal(given.monte_carlo_gap, 1 - results.monte_carlo_value.values)
    assert not {"optimum", "monte_carlo_gap"} & set(without.variables)
    assert describe(without).startswith("monte_carlo_value")


def test_where_each_reference_comes_from():
    class Changed(envs.AmericanPut):
        pass

    optima, sources = found(PUT, ["cvar:0.6", "var:0.5", "mean"], {"cvar:.60": 0.5})
    assert (optima[0][::2], sources) == ([0.5, 0.259], [["given", "", "grid"]])
    others = {"old": envs.trading(), "own": Changed(0.1, 0.3, 0.1, 10), "slow": envs.mean_reversion(horizon=100)}
    assert found(others, "mean")[1] == [[""]] * 3
    assert found(others, "mean", {"own": 2, "slow": {"mean": 3}})[0][1:] == [[2], [3]]


@pytest.mark.parametrize(
    ("problems", "risks", "reference", "message"),
    [
        (PUT, ["mean", "cvar:0.1"], 1.0, "map each SPEC"),
        ({"a": PUT, "b": PUT}, "mean", {"mean": 1.0}, "map each label"),
        ({"a": PUT}, "mean", {"c": {"mean": 1.0}}, "problem in reference"),
        (PUT, "mean", {"cvar:0.1": 1.0}, "risk measure in reference"),
        (PUT, "mean", np.nan, "reference is nan"),
        (PUT, "mean", True, "reference is True"),
        (PUT, "mean", "grid", "reference is 'grid'"),
        (envs.history_matters(), "mean", 1.0, "planned exactly"),
    ],
)
def test_a_bad_reference_is_refused(problems, risks, reference, message):
    with pytest.raises(InputError, match=message):
        found(problems, risks, reference)
