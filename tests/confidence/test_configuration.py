"""Classes named in TOML, and the pictures of the diagnostics."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import rsjax
from rsjax import InputError, envs, io
from rsjax.cli.classes import attach_classes
from rsjax.cli.plugins import Folder
from rsjax.hypotheses.model_class import probabilities_at
from rsjax.plot.curves import bound, set_size

pytestmark = pytest.mark.usefixtures("quick_compile")

HEADER = "idstatefrom,idaction,idstateto,probability,reward"
FAMILY = """
import rsjax

def family(theta, horizon, start):
    rows = [(s, *row) for s in (0, 1) for row in [(0, 0, 1 - theta[0], 0), (0, 1, theta[0], 1), (1, 0, 1, 0)]]
    return rsjax.mdp.from_outcomes(*zip(*rows), horizon=horizon, start=start, states=[1, 2], actions=[1, 2])
"""


def rows(win, suffix=""):
    return "".join(f"{s},1,1,{1 - win},0{suffix}\n{s},1,2,{win},1{suffix}\n{s},2,1,1,0{suffix}\n" for s in (1, 2))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "both.csv").write_text(f"{HEADER},idoutcome\n{rows(0.25, ',7')}{rows(0.5, ',8')}")
    for name, win in {"low": 0.25, "high": 0.5}.items():
        (tmp_path / f"{name}.csv").write_text(f"{HEADER}\n{rows(win)}")
    phis = [[[[win, 1 - win], [0, 1]]] * 2 for win in (0.25, 0.5)]
    np.savez(tmp_path / "rank.npz", phis=phis, psis=[[[0, 1], [1, 0]]], rewards=np.tile([0, 1], (2, 2, 1)))
    np.savez(tmp_path / "factors.npz", factor_0=np.flip(phis, -1), rewards=np.tile([0, 1], (2, 2, 1)))
    (tmp_path / "own.py").write_text(FAMILY)
    np.savez(tmp_path / "soft.npz", utilities=np.zeros((3, 2, 2)))
    return tmp_path


def truth(folder):
    return rsjax.load(folder / "both.csv", model=8, horizon=2, start=2)


@pytest.mark.parametrize(
    ("table", "count"),
    [
        ({"kind": "file", "path": "both.csv"}, 2),
        ({"kind": "list", "sources": ["low.csv", "high.csv"]}, 2),
        ({"kind": "product", "sources": ["low.csv", "high.csv"]}, 4),
        ({"kind": "mixture", "sources": ["low.csv", "high.csv"], "divisions": 4}, 5),
        ({"kind": "low-rank", "path": "rank.npz"}, 2),
        ({"kind": "factored", "path": "factors.npz", "parents": [[0]]}, 2),
    ],
)
def test_model_classes_take_the_problem_s_options_and_hold_its_truth(folder, table, count):
    problem = attach_classes(truth(folder), {"models": table}, Folder(folder))
    assert len(problem.models) == count
    assert (problem.models.distance(problem.mdp) < 1e-12).sum() == 1


@pytest.mark.parametrize(
    ("table", "point"),
    [
        ({"kind": "linear-mixture", "sources": ["low.csv", "high.csv"]}, [0, 1]),
        ({"kind": "linear-mixture", "path": "both.csv", "shared": False}, [0, 1, 0, 1]),
        ({"kind": "parametric", "family": "own.py:family", "bounds": [[0.25, 1]]}, [1 / 3]),
    ],
)
def test_infinite_classes_hold_the_truth(folder, table, point):
    problem = attach_classes(truth(folder), {"models": table}, Folder(folder))
    expected = probabilities_at(problem.models.listed.outcomes, problem.mdp)
    assert np.abs(problem.models.probabilities(np.array(point)) - expected).max() < 1e-6


def test_a_grid_over_a_built_in_problem(folder):
    table = {"kind": "grid", "source": "gamblers-ruin", "grid": {"win": [0.4, 0.6, 0.8]}}
    problem = attach_classes(envs.gamblers_ruin(horizon=3, win=0.6), {"models": table}, Folder(folder))
    np.testing.assert_allclose(problem.models.distance(problem.mdp), [0.2, 0, 0.2], atol=1e-12)


def test_policies_and_values_are_built_from_what_comes_before(folder):
    tables = {"values": {"kind": "closure"}, "policies": {"kind": "all", "markov": True}}
    problem = attach_classes(truth(folder), tables | {"models": {"kind": "file", "path": "both.csv"}}, Folder(folder))
    assert (len(problem.policies), problem.values.counts[-1]) == (8, 2)
    np.savez(
        folder / "distributions.npz",
        **{f"step_{h}": distributions[:, :, 0] for h, distributions in enumerate(problem.values.laws)},
    )
    io.save_policy(folder / "policy.npz", problem.policies[3])
    tables = {
        "values": {"kind": "file", "path": "distributions.npz"},
        "policies": {"kind": "list", "paths": ["policy.npz"]},
    }
    stored = attach_classes(truth(folder), tables, Folder(folder))
    assert (len(stored.policies), stored.values.counts) == (1, problem.values.counts)
    assert attach_classes(
        stored, {"policies": {"kind": "softmax", "path": "soft.npz"}}, Folder(folder)
    ).policies.randomised


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"models": {"path": "both.csv"}}, r"\[env.models\]: it must be a table with a kind"),
        ({"models": {"kind": "files"}}, "Did you mean 'file'"),
        ({"models": {"kind": "file", "paht": "both.csv"}}, "Did you mean 'path'"),
        ({"models": {"kind": "file"}}, "needs the key path"),
        ({"models": {"kind": "linear-mixture"}}, "either as a list of sources or as the path"),
        ({"models": {"kind": "parametric", "family": "own.py", "bounds": [[0, 1]]}}, "names no function"),
        ({"models": {"kind": "parametric", "family": "own.py:famly", "bounds": [[0, 1]]}}, "Did you mean 'family'"),
        ({"models": {"kind": "factored", "path": "factors.npz", "parents": [[0], [1]]}}, "no array named 'factor_1'"),
        ({"models": {"kind": "list", "sources": "low.csv"}}, "sources is 'low.csv'"),
        ({"models": {"kind": "low-rank", "path": "low.csv"}}, "is not an .npz file"),
        ({"models": {"kind": "low-rank", "path": "soft.npz"}}, "unknown array"),
        ({"values": {"kind": "closure"}}, r"add an \[env.models\] table"),
    ],
)
def test_bad_tables(folder, tables, message):
    with pytest.raises(InputError, match=message):
        attach_classes(truth(folder), tables, Folder(folder))


@pytest.fixture
def results():
    dims, ramp = ("agent", "problem", "risk", "seed", "episode"), np.arange(1.0, 5)

    def variable(*scales):
        return dims, np.reshape(scales, (3, 1, 1, 1, 1)) * np.ones((3, 1, 2, 2, 1)) * ramp

    variables = {
        "cumulative_regret": variable(1, 2, 3),
        "cumulative_class_regret": variable(np.nan, 0.5, np.nan),
        "cumulative_cdf_error": variable(1, 2, np.nan),
        "set_size": variable(5, 6, np.nan),
        "optimum_lower": (("problem", "risk"), [[0, 0]]),
        "optimum_upper": (("problem", "risk"), [[0, 0]]),
        "lipschitz": (("problem", "risk"), [[10, np.nan]]),
    }
    coords = {"agent": ["m", "$v", "other"], "problem": ["p"], "risk": ["cvar:0.1", "var:0.1"], "episode": ramp}
    yield xr.Dataset(variables, coords)
    plt.close("all")


def test_the_bound_is_drawn_over_the_regret_that_it_bounds(results):
    cvar, var = bound(results)
    assert [line.get_ydata()[0] for line in cvar.lines] == [1, 10, 0.5, 20]
    assert [line.get_ydata()[0] for line in var.lines] == [1, 0.5]
    assert "no Lipschitz constant" in var.get_title()
    (alone,) = bound(results.sel(agent="m", risk="cvar:0.1"))
    assert len(alone.lines) == 2


def test_set_sizes_are_drawn_for_the_agents_that_have_them(results):
    assert [line.get_ydata()[0] for line in set_size(results)[0].lines] == [5, 6]
    with pytest.raises(InputError, match="no agent in these results records set_size"):
        set_size(results.sel(agent=["other"]))
