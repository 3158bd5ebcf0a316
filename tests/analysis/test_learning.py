"""Whether an agent has learned: its last quarter, and the uniform policy's regret."""

import numpy as np
import pytest

import rsjax
from rsjax import analysis
from rsjax.analysis.reports import describe
from tests.analysis.made import made


def roots(episodes):
    results = made([[1, 3], [0, 0]], episodes=episodes)
    return results.assign(cumulative_regret=10 * results.cumulative_regret / np.sqrt(results.episode))


@pytest.mark.parametrize("episodes", [[1, 25, 75, 100], np.geomspace(1, 7e12, 300).round().cumsum().astype(int)])
def test_the_quarters_of_a_root_law(episodes):
    row = analysis.quarters(roots(list(map(int, episodes)))).iloc[0]
    root = np.sqrt(episodes[-1])
    expected = [root, (2 - 3**0.5) * root, 2 - 3**0.5]
    np.testing.assert_allclose(row[["first", "last", "ratio"]].astype(float), expected, rtol=3e-3)
    assert (row.low, row.high) == pytest.approx((row["last"] / 2, row["last"] * 1.5))


def test_quarters_need_records_near_their_ends():
    with pytest.raises(rsjax.InputError, match="too few episodes were recorded"):
        analysis.quarters(roots([50, 100]))


@pytest.mark.parametrize("uniform", [0.0, 2.0], ids=["rewards", "costs"])
def test_a_summary_names_the_agents_that_did_no_better_than_uniform(uniform):
    optimised = [["cvar:0.1"]] * 3 + [["mean"], ["nothing"]]
    results = made([[5, 5], [9, 9.4], [9, 11], [12, 12], [10, 10]], "abcdu", optimised=optimised)
    assert "advice" not in analysis.summary(results)
    results["uniform_value"] = ("problem", "risk"), [[uniform]]
    assert [advice.partition(" ")[0] for advice in analysis.summary(results).advice] == ["", "hardly", "no", "no", ""]
    assert 'note: c did no better than the uniform policy. Try preset = "practical", a smaller' in describe(results)
    assert "note: d did no better than the uniform policy. Try an agent for this measure" in describe(results)
    assert "Try a smaller bonus or more episodes." in describe(results.assign_attrs(preset="practical"))
    assert "advice" not in analysis.summary(results.assign(uniform_value=results.optimum_lower))


def test_a_long_run_is_drawn_on_logarithmic_axes_down_to_the_precision_of_each_agent():
    results = made([[1e-4, 1e-4]] * 2, episodes=[10**9, 10**12])
    results = results.assign(
        cumulative_regret=0 * results.cumulative_regret + 50, run_dtype=("agent", ["float64", "float32"])
    )
    (ax,) = rsjax.plot.regret(results)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert [np.isfinite(line.get_ydata()).all() for line in ax.lines] == [True, False]
    assert rsjax.plot.regret(results, log="none")[0].get_xscale() == "linear"
