"""What the reports say of a regret that is not exact, and of a rounded problem."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import rsjax
from rsjax import agents, analysis, envs
from rsjax.analysis import combining
from rsjax.cli import main
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.results_file import tuning_record, tuning_runs
from rsjax.sweep.tuning import Tuning
from tests.analysis.made import made, rounded, with_error
from tests.analysis.test_tables import marks

LUCK = np.array([-3, -2, -1, 0, 0, 1, 2, 3])
THREE = made(LUCK + np.array([[100], [103], [150]]), "abc")
GROWING = made([[[[10] * 2], [[40] * 2]], [[[20] * 2], [[40] * 2]]], problems=["p[horizon=2]", "p[horizon=4]"])
GROWING.coords["horizon"] = "problem", [2, 4]
REPORTS = [], ["--latex"], ["--markdown"], ["--compare", "a", "b"], ["--exponent"], ["--scaling", "horizon"]


def outputs(results, folder):
    """What each report prints, and the exported file."""
    results.to_netcdf(folder / "results.nc", engine="h5netcdf")
    outcomes = [CliRunner().invoke(main, ["summary", str(folder), *options]) for options in REPORTS]
    assert [outcome.exit_code for outcome in outcomes] == [0] * len(REPORTS)
    analysis.export_csv(results, folder / "all.csv", overwrite=True)
    return [*(outcome.stdout for outcome in outcomes), (folder / "all.csv").read_text()]


def bracketed(results, lower, upper):
    return results.assign(optimum_lower=results.optimum_lower * lower, optimum_upper=results.optimum_upper * upper)


@pytest.mark.slow
def test_exact_results_of_the_true_problem_mention_neither(tmp_path):
    assert outputs(rounded(with_error(GROWING, 0), np.nan, np.nan), tmp_path) == outputs(GROWING, tmp_path)


def test_every_report_shows_the_error(tmp_path):
    summary, latex, markdown, compared, *fits, _ = outputs(with_error(GROWING, [0.301, 0]), tmp_path)
    assert [line.split()[-1] for line in summary.splitlines()[1:4]] == ["regret_error", "0.31", "0"]
    assert r"{\scriptsize regret error \ensuremath{\leq} 0.31}" in latex
    assert "**10 ± 0** (regret error ≤ 0.31)" in markdown
    assert all("no part of the 95" in text for text in (summary, latex, markdown, compared, *fits))
    rows = pd.read_csv(tmp_path / "all.csv")
    assert rows.columns[5:7].tolist() == ["cumulative_regret", "regret_error"]
    assert rows.regret_error.tolist() == [0.1505, 0.301] * 4 + [0] * 8


def test_the_error_of_a_mean_is_the_mean_of_the_errors_and_belongs_to_the_regret_alone():
    results = made([[[[1, 3]], [[5, 7]]]], "a", "pq")
    results = results.assign(regret_error=results.cumulative_regret / 10, size=results.cumulative_regret)
    assert analysis.summary(results).regret_error.tolist() == pytest.approx([0.2, 0.6])
    assert analysis.summary(results, over="problem").regret_error.item() == pytest.approx(0.4)
    assert analysis.summary(results.sel(problem="q", agent="a", episode=5)).regret_error.item() == pytest.approx(0.3)
    assert "regret_error" not in analysis.summary(results, variable="size")


@pytest.mark.parametrize(
    ("errors", "expected"),
    [(1.4, "b.."), (1.5, "tt."), ([0, 3, 0], "tt."), ([3, 0, 0], "tt."), ([0, 0, 50], "t.t"), (np.inf, "b..")],
)
def test_no_agent_is_the_best_by_a_margin_within_the_sum_of_the_errors(errors, expected):
    results = with_error(THREE, errors)
    assert marks(results) == expected
    assert (analysis.table(results).frame.p_value == 1).tolist() == [mark != "." for mark in expected]
    assert ("**" in analysis.table(results.isel(seed=[0])).to_markdown()) == ("b" in expected)


def test_a_margin_on_the_shared_seeds_must_exceed_the_errors_too():
    parts = with_error(made([[10, 20, 30]], "a"), 1), with_error(made([[11, 21, 31, 500]], "b"), 1)
    with pytest.warns(rsjax.RsjaxWarning, match="missing"):
        assert marks(analysis.combine(*parts)) == "tt"


@pytest.mark.parametrize(("error", "share", "note"), [(1, 1, ""), (2, 0, "the difference is within the regret error")])
def test_a_comparison_has_the_sum_of_the_errors(error, share, note):
    (row,) = analysis.compare(with_error(THREE, [1.5, error, 9]), "a", "b").itertuples()
    assert (row.difference, row.regret_error, row.share_lower, row.note) == (-3, 1.5 + error, share, note)


@pytest.mark.slow
def test_an_error_with_no_bound_is_not_printed_and_stops_no_comparison(tmp_path):
    plain = bracketed(GROWING, 1, np.nan)
    assert outputs(with_error(plain, np.inf), tmp_path)[:-1] == outputs(plain, tmp_path)[:-1]
    mixed = with_error(GROWING, 1)
    mixed.regret_error[:, 0] = np.inf
    texts = outputs(mixed, tmp_path)
    assert "unknown" in texts[0]
    assert not any("inf" in text for text in texts)
    assert marks(mixed) == "b.tt"


def test_the_error_of_an_exponent_is_reached_at_a_corner_of_the_errors():
    results = with_error(made([[10, 10], [1, 1]], episodes=(2, 5, 10)), 0).copy(deep=True)
    results.regret_error[:] = [0.5, 0.6, 1]
    x = np.array([2, 5, 10])
    corners = itertools.product([-1, 1], repeat=3)
    slopes = np.array([np.polyfit(np.log(x), np.log(x + np.multiply(c, [0.5, 0.6, 1])), 1)[0] for c in corners])
    np.testing.assert_allclose(analysis.exponent(results, first=2).exponent_error, [abs(slopes - 1).max(), np.nan])
    fits = analysis.scaling(with_error(GROWING, [2, 0]), "horizon")
    assert fits.exponent_error.tolist() == pytest.approx([np.log2(42 / 8) - 2, 0])


def test_every_report_says_which_problem_was_rounded(tmp_path):
    results = rounded(GROWING, np.nan, 0.25)
    for text in outputs(results, tmp_path)[:-1]:
        assert "he regret is that of the problem with rewards rounded to multiples of 0.25 on p" in text
    rows = pd.read_csv(tmp_path / "all.csv").fillna({"rounding_step": 0, "note": ""})
    assert set(zip(rows.problem, rows.rounding_step, rows.note, strict=True)) == {
        ("p[horizon=2]", 0, ""),
        ("p[horizon=4]", 0.25, "rewards rounded to multiples of 0.25"),
    }
    assert analysis.summary(results).rounding_step.fillna(0).tolist() == [0, 0, 0.25, 0.25]
    assert "rounded" not in analysis.table(results.isel(problem=0)).caption
    assert "multiples of 0.25. " in analysis.table(results.isel(problem=1)).caption


@pytest.mark.parametrize("lazy", [False, True])
def test_a_part_that_lacks_the_variables_is_exact_and_not_rounded(lazy, monkeypatch):
    monkeypatch.setattr(combining, "_LOADED_BYTES", 0 if lazy else 10**8)
    ours = rounded(with_error(made([[1, 2]], "a"), 0.5), 0.25)
    joined = analysis.combine(ours, made([[3, np.nan]], "a", "q"), ours.drop_vars(["regret_error", "rounding_step"]))
    np.testing.assert_array_equal(joined.regret_error[0, :, 0, :, -1], [[0.5, 0.5], [0, np.nan]])
    np.testing.assert_array_equal(joined.rounding_step, [0.25, np.nan])


@pytest.mark.parametrize("other", [THREE, rounded(THREE, np.nan), rounded(THREE, 2e-8)])
def test_a_rounded_problem_is_not_pooled_with_another_of_its_name(other):
    with pytest.raises(rsjax.InputError, match="'p' has rewards rounded to multiples of 1e-08 in argument 1, and "):
        analysis.combine(rounded(THREE, 1e-8), other)


def test_optima_and_shared_runs_may_differ_within_their_errors():
    ours = with_error(bracketed(made([[1, 2]], "a"), 1, 1.2), 0.5)
    joined = analysis.combine(ours, with_error(bracketed(made([[1.7, 2]], "a"), 1.1, 1.3), 0.25))
    assert (joined.optimum_lower.item(), joined.optimum_upper.item()) == (1, 1.3)
    assert (joined.cumulative_regret[0, 0, 0, 0, -1], joined.regret_error[0, 0, 0, 0, -1]) == (1.7, 0.25)
    with pytest.raises(rsjax.InputError, match=r"cumulative_regret is 1 in argument 1, and 1\.8"):
        analysis.combine(ours, with_error(bracketed(made([[1.8, 2]], "a"), 1.1, 1.3), 0.25))
    for ends in [(1.25, 1.3), (1.1, np.nan)]:
        with pytest.raises(rsjax.InputError, match="optimum_lower is 1 in argument 1"):
            analysis.combine(ours, bracketed(made([[1, 2]], "b"), *ends))


def test_a_vague_run_does_not_reconcile_two_exact_ones_that_differ():
    parts = [with_error(made([[final]], "a"), error) for final, error in [(1, 0), (3, 5), (5, 0)]]
    with pytest.raises(rsjax.InputError, match="is 1 in argument 1, and 5 in argument 3"):
        analysis.combine(*parts)


def test_the_tuning_runs_keep_their_errors_when_joined():
    def tuned(label, error):
        record = tuning_record(with_error(made([[1, 2]] * 2, [f"{label}[x=1]", f"{label}[x=2]"]), error))
        chosen = ("agent", "problem", "risk"), [[["x=1"]]]
        return xr.merge([with_error(made([[5, 6]], label), 9).assign(chosen=chosen), record], compat="override")

    runs = tuning_runs(analysis.combine(tuned("a", [0.5, 0.25]), tuned("b", 0)))
    assert analysis.summary(runs).regret_error.tolist() == [0.5, 0.25, 0, 0]


@pytest.mark.parametrize(
    ("error", "warning"),
    [(1, "the best setting"), (np.inf, "the best setting"), (2, "the chosen .* within the regret error"), (25, None)],
)
def test_tuning_calls_no_setting_the_best_within_the_error(error, warning, recwarn):
    grid = rsjax.Grid(agents.UCBVI(), bonus=[1, 2, 3])
    request = SweepRequest(envs.zero_mean(), grid, "cvar:0.1", 10, 2, None, "float32", 10, None)
    assert Tuning.of(request, 8, None, None)._best_rows(with_error(THREE, error)).item() == 0
    said = pd.Series([str(each.message) for each in recwarn], dtype=str)
    assert said.str.match(warning or "").tolist() == [True] * bool(warning)
