import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import rsjax
from rsjax import analysis
from rsjax.analysis import combining
from rsjax.analysis.results import named, subset
from rsjax.sweep.results_file import played_as
from tests.analysis.made import made
from tests.sweep.toys import Greedy, bandit

FINAL = np.random.default_rng(0).uniform(1, 2, (3, 2, 2, 6))
WHOLE = made(FINAL, "abc", "pq", ["mean", "cvar:0.1"])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dimension", ["agent", "problem", "risk", "seed"])
def test_overlapping_parts_give_the_whole_again(dimension, lazy, monkeypatch):
    monkeypatch.setattr(combining, "_LOADED_BYTES", 0 if lazy else 10**8)
    joined = analysis.combine(
        WHOLE.isel({dimension: [0]}), WHOLE.isel({dimension: slice(1, None)}), WHOLE.isel(seed=[1])
    )
    assert joined.cumulative_regret.variable._in_memory != lazy
    pd.testing.assert_frame_equal(analysis.table(joined).frame, analysis.table(WHOLE).frame)
    xr.testing.assert_equal(joined.drop_vars("played").isel(seed=[4, 0], agent=1), WHOLE.isel(seed=[4, 0], agent=1))


def test_missing_runs_and_pairs_are_left_out_with_a_warning(tmp_path):
    ours, theirs = made([[1, 2, 3, 100]], "a", risks=["mean", "cvar:0.1"]), made([[2, 4, 6]], "b", seeds=[1, 2, 7])
    joined = analysis.combine(ours, theirs)
    with pytest.warns(rsjax.RsjaxWarning, match="missing runs.* 2 of 10 for a, 7 of 10 for b"):
        rows = analysis.summary(joined)
    assert rows[["agent", "mean", "samples"]].values.tolist() == [["a", 26.5, 4], ["a", 26.5, 4], ["b", 4, 3]]
    with pytest.warns(rsjax.RsjaxWarning, match="missing pairs.* 8 of 10"):
        (row,) = analysis.compare(joined, "a", "b").itertuples()
    assert (row.risk, row.difference, row.share_lower, row.samples) == ("cvar:0.1", -0.5, 0.5, 2)
    with pytest.warns(rsjax.RsjaxWarning, match="missing runs"):
        last = analysis.table(joined).to_markdown().splitlines()[-1]
    assert last.split()[:4] == ["|", "b", "|", "–"]
    assert "n = 3" in last
    with pytest.warns(rsjax.RsjaxWarning, match="missing runs"):
        analysis.export_csv(joined, tmp_path / "all.csv")
    assert pd.read_csv(tmp_path / "all.csv").cumulative_regret.notna().tolist() == [True] * 22
    with pytest.raises(rsjax.InputError, match="share no problem"):
        analysis.compare(joined.sel(seed=[0, 7]), "a", "b")


def test_instances_are_paired_on_the_seeds_that_both_agents_have():
    ours, theirs = made([[1, 2, 90]], "a", "pq"), made([[2, 3]], "b", "pq")
    with pytest.warns(rsjax.RsjaxWarning, match="missing pairs"):
        assert analysis.compare(analysis.combine(ours, theirs), "a", "b", over="problem").difference.item() == -1


def test_results_joined_by_xarray_lose_their_empty_runs_too():
    parts = [made([[1, 1, 1]], "a"), made([[2, 2]], "b")]
    joined = xr.concat(parts, "agent", data_vars="minimal", join="outer", coords="minimal", compat="override")
    with pytest.warns(rsjax.RsjaxWarning, match="1 of 3"):
        assert analysis.compare(joined, "a", "b")[["difference", "share_lower"]].values.tolist() == [[-1, 1]]


def test_the_nan_of_a_run_that_was_played_stays():
    joined = analysis.combine(made([[1, np.nan]], "a"), made([[2, 3]], "b"))
    np.testing.assert_array_equal(analysis.summary(joined)["mean"], [np.nan, 2.5])
    assert analysis.compare(joined, "a", "b")[["difference", "share_lower"]].isna().all(axis=None)


def test_sweeps_of_different_lengths_meet_at_the_episodes_that_both_recorded():
    short, long = made([[1, 2]], "a", episodes=(2, 4, 6)), made([[3, 5]], "b", episodes=(4, 8))
    with pytest.warns(rsjax.RsjaxWarning, match="stop at episode 4"):
        assert analysis.summary(analysis.combine(short, long))["mean"].tolist() == pytest.approx([0.6, 1.6])
    with pytest.raises(rsjax.InputError, match="no episode was recorded by all"):
        analysis.combine(short, long.sel(episode=[8]))


def described(kind, label, text):
    configuration = json.loads(WHOLE.configuration)
    configuration[kind][label] = text
    return WHOLE.assign_attrs(configuration=json.dumps(configuration))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            WHOLE.assign(WHOLE[["optimum_lower", "optimum_upper"]] / 2),
            "problem 'p', risk 'mean', optimum_lower is 1 in .* 0.5",
        ),
        (described("problems", "q", "Problem(5)"), r"problem 'q' is Problem\(\) in argument 1, and Problem\(5\)"),
        (described("agents", "b", "Toy(bonus=2)"), r"agent 'b' is Toy\(\) in argument 1, and Toy\(bonus=2\)"),
        (
            WHOLE.assign(cumulative_regret=WHOLE.cumulative_regret + (WHOLE.seed == 4)),
            "agent 'a', problem 'p', .* seed 4",
        ),
        (WHOLE.assign(chosen=(("agent", "problem", "risk"), np.full((3, 2, 2), "x=1"))), "chosen is '' in .*'x=1'"),
        (WHOLE.sel(seed=0), "lack the dimension seed"),
        ([WHOLE], "argument 2 is a list"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_the_difference(other, message):
    with pytest.raises(rsjax.InputError, match=message):
        analysis.combine(WHOLE, other)


def test_the_instances_of_different_generators_are_not_pooled():
    parts = [made([[n, n]], "a", [f"{name}[seed={i}]" for i in (0, 1)]) for n, name in enumerate("xy")]
    rows = analysis.summary(analysis.combine(*(part.assign_attrs(instances=2) for part in parts)))
    assert rows[["problem", "mean"]].values.tolist() == [["x", 0], ["y", 1]]


@pytest.mark.filterwarnings("ignore:the best setting")
def test_a_tuned_sweep_of_variants_and_instances_is_reported_alike_whole_and_from_its_parts(quick_compile, tmp_path):
    grid = rsjax.ProblemGrid(lambda p, seed: bandit(p - 0.01 * seed), "arms", p=[0.1, 1.0], seed=[0, 1])
    learners = {"a": rsjax.Grid(Greedy(), noise=[0.0, 0.5]), "b": Greedy(noise=9.0)}
    tuned = rsjax.tune(grid, learners, "mean", episodes=60, seeds=2, tuning_seeds=2)
    joined = analysis.combine(
        tuned.sel(agent=["a"]).isel(problem=[0, 1]), tuned.sel(agent=["b"]), tuned.isel(problem=[2, 3])
    )
    frame = analysis.table(joined).frame
    pd.testing.assert_frame_equal(frame, analysis.table(tuned).frame)
    assert frame.problem.tolist() == ["p=0.1"] * 2 + ["p=1"] * 2
    assert frame["mean"].tolist() == pytest.approx(
        tuned.cumulative_regret.values[..., -1].reshape(2, 2, 4).mean(-1).T.ravel()
    )
    assert frame.chosen.tolist() == tuned.chosen.values[:, ::2, 0].T.ravel().tolist()
    assert set(frame.note) == {"objective unknown"}
    assert played_as(joined, "a", "arms[p=1,seed=1]", "mean") == f"a[{frame.chosen[2]}]"
    xr.testing.assert_equal(*(rsjax.sweep.tuning_runs(part).cumulative_regret for part in (joined, tuned)))
    analysis.export_csv(joined, tmp_path / "all.csv")
    row = pd.read_csv(tmp_path / "all.csv").query("agent == 'a'").iloc[-1]
    assert (row.p, row.variant, row.chosen) == (1, "p=1", frame.chosen[2])
    other = tuned.assign_attrs(configuration=tuned.configuration.replace("Greedy", "Other"))
    with pytest.raises(rsjax.InputError, match=r"agent 'a\[noise=.* is Greedy"):
        analysis.combine(tuned.sel(agent=["a"]), other)


def test_names_select_by_label_spec_and_variant():
    results = made(np.ones((3, 2)), ["a[x=1]", "a[x=2]", "b[x=1]"], ["r[h=1]", "r[h=2]"], ["mean", "cvar:0.1"])
    assert named(results, "agent", ["b", "a", "a[x=2]"]) == ["b[x=1]", "a[x=1]", "a[x=2]"]
    part = subset(results.assign_coords(variant=("problem", ["h=1", "h=2"])), risk=["CVaR:.10"], problem=["h=2"])
    assert (part.risk.item(), part.problem.item(), part.agent.size) == ("cvar:0.1", "r[h=2]", 3)
    assert analysis.compare(results, "b", "a[x=2]")["first"][0] == "b[x=1]"
    with pytest.raises(rsjax.InputError, match=r"'a' has 2 settings; name one of them: a\[x=1\], a\[x=2\]"):
        analysis.compare(results, "a", "b")
    with pytest.raises(rsjax.InputError, match="unknown agent 'c'"):
        named(results, "agent", ["c"])
