import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot as plt

import rsjax
from rsjax import analysis
from rsjax.analysis.samples import bootstrap


def results_of(values, episodes):
    """Results with these [agent, problem, seed, episode] regrets."""
    agents, problems, seeds, _ = values.shape
    optimum = ("problem", "risk"), np.zeros((problems, 1))
    regret = ("agent", "problem", "risk", "seed", "episode"), values[:, :, None]
    labels = {"agent": list("ab")[:agents], "problem": [f"p{i}" for i in range(problems)], "risk": ["mean"]}
    variables = {"cumulative_regret": regret, "optimum_lower": optimum, "optimum_upper": optimum}
    return xr.Dataset(variables, {**labels, "seed": range(seeds), "episode": episodes})


@pytest.mark.slow
def test_intervals_cover_the_mean_at_their_level_and_are_seeded():
    results = results_of(np.random.default_rng(0).normal(3, 1, (1, 300, 60, 1)), [1])
    table = analysis.summary(results)
    assert 0.91 < ((table.low < 3) & (table.high > 3)).mean() < 0.98
    assert table[:1].equals(analysis.summary(results.isel(problem=[0])))


def test_over_instances_the_interval_is_that_of_the_instances():
    means = np.random.default_rng(0).normal(0, 1, 100)
    results = results_of(np.broadcast_to(means[:, None, None], (1, 100, 50, 1)), [1]).assign_attrs(instances=100)
    (row,) = analysis.summary(results).itertuples()
    assert row.high - row.low == pytest.approx(2 * 1.96 * means.std() / 10, rel=0.1)


def test_a_comparison_is_paired():
    luck = np.random.default_rng(0).normal(0, 100, (1, 30, 1))
    (row,) = analysis.compare(results_of(np.stack([luck, luck + 2]), [1]), "a", "b").itertuples()
    assert (row.low, row.difference, row.high, row.share_lower) == pytest.approx((-2, -2, -2, 1))
    with pytest.raises(rsjax.InputError, match="unknown agent 'c'"):
        analysis.compare(results_of(np.stack([luck, luck]), [1]), "a", "c")


def test_the_exponent_of_a_power_law_is_found():
    episodes, scales = np.arange(10, 2001, 10), np.random.default_rng(0).uniform(1, 2, (1, 20, 1))
    table = analysis.exponent(results_of(np.stack([scales * episodes**0.5, 0 * scales * episodes]), episodes))
    np.testing.assert_allclose(table[["exponent", "low", "high"]], [[0.5] * 3, [np.nan] * 3])


def test_the_plot_draws_the_means_on_the_callers_axes_and_marks_a_bracket():
    values = np.random.default_rng(0).uniform(size=(2, 2, 5, 4))
    results = results_of(values, [1, 2, 3, 4]).assign(optimum_upper=(("problem", "risk"), [[0.0], [0.1]]))
    figure, given = plt.subplots(1, 2)
    axes = rsjax.plot.regret(results, axes=given)
    assert list(axes) == list(given)
    np.testing.assert_allclose(axes[1].lines[0].get_ydata(), values[0, 1].mean(0))
    assert axes[0].lines[0].get_linestyle() != axes[0].lines[1].get_linestyle()
    assert ["bracketed" in ax.get_title() for ax in axes] == [False, True]
    plt.close(figure)
    (one,) = rsjax.plot.regret(results.sel(agent="b", problem="p0", seed=0))
    np.testing.assert_allclose(one.lines[0].get_ydata(), values[1, 0, 0])
    plt.close(one.figure)


@pytest.mark.parametrize("count", [7, pytest.param(3000, marks=pytest.mark.slow)])
def test_the_interval_is_the_percentile_bootstrap_of_the_seeded_draws(count):
    rows = np.random.default_rng(1).exponential(size=(count, 2))
    means = rows[np.random.default_rng(5).integers(count, size=(2000, count))].mean(1)
    np.testing.assert_allclose(bootstrap(rows, seed=5)[1:], np.quantile(means, [0.025, 0.975], axis=0), rtol=1e-12)
