"""`rsjax plot` on a tuned study of several problems."""

import json
import re

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

import rsjax
from tests.cli.test_run import call
from tests.plot.studies import entries, study

STUDY = """
episodes = 30
seeds = 2
risk = "cvar:0.5"
[tune]
seeds = 2
[env]
source = "random-tabular"
horizon = 1
params = {states = 1, actions = 2, rewards = {sweep = [2, 3]}}
[agents.a]
kind = "tests.sweep.toys:Greedy"
noise = {sweep = [1, 0.01, 0.1]}
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the best setting")
def test_one_command_draws_a_tuned_study_and_another_folder(tmp_path, quick_compile):
    def run(text, name):
        (tmp_path / "study.toml").write_text(text)
        assert call("run", tmp_path / "study.toml", "--out", tmp_path / name).exit_code == 0
        return tmp_path / name

    def plot(*words):
        with mpl.rc_context({"svg.fonttype": "none"}):
            return call("plot", tuned, *words)

    tuned = run(STUDY, "tuned")
    other = run(
        STUDY.replace("[tune]\nseeds = 2", "").partition("[agents")[0] + '[agents.u]\nkind = "uniform"', "other"
    )
    assert {path.stem for path in tuned.glob("*.png")} == {"regret", "sensitivity", "scaling-rewards"}

    results = rsjax.open_results(tuned)
    axes = rsjax.plot.sensitivity(results)
    trials = rsjax.open_results(tuned / "tuning").cumulative_regret[..., -1].mean("seed").sortby("noise")
    assert list(entries(axes)) == ["a (¶ objective unknown)", "chosen"]
    for problem, ax in enumerate(axes):
        line, ring = ax.lines
        assert line.get_ydata() == pytest.approx(trials.values[:, problem, 0])
        assert f"noise={ring.get_xdata().item():g}" == results.chosen.values[0, problem, 0]
    plt.close(axes[0].figure)

    words = [other, "--all", "--out", tmp_path / "paper" / "fig.svg", "--width", 3.3, "--label", "a", "Ours"]
    assert plot(*words).exit_code == 0
    pictures = {path.stem: path.read_text(encoding="utf-8") for path in (tmp_path / "paper").iterdir()}
    assert set(pictures) == {"fig-regret", "fig-sensitivity", "fig-scaling-rewards"}
    assert all('width="237.6pt"' in text and ">Ours (¶ objective unknown" in text for text in pictures.values())
    assert "optimises nothing" in pictures["fig-scaling-rewards"]
    assert "--overwrite" in plot(*words).stderr
    assert "only one of" in plot(*words, "--sensitivity").stderr
    assert "picture format" in plot("--out", tmp_path / "a.gif").stderr


def test_the_agents_of_a_grown_study_keep_their_colours_beside_another_folder(tmp_path):
    # "Mine" joined last, though it is listed first, and all three names ask for one colour.
    grown = study(["Mine", "mine"], ["mean"], seeds=1).assign_attrs(agent_order=json.dumps(["mine", "Mine"]))
    grown.to_netcdf(tmp_path / "grown.nc")
    study(["MINE"], ["mean"], seeds=1).to_netcdf(tmp_path / "other.nc")
    colours = []
    for names in (["grown.nc"], ["grown.nc", "other.nc"]):
        call("plot", *map(tmp_path.joinpath, names), "--agent", "mine", "--out", tmp_path / f"{len(names)}.svg")
        colours.append(set(re.findall(r"stroke: (#\w+)", (tmp_path / f"{len(names)}.svg").read_text(encoding="utf-8"))))
    assert colours == [{"#000000", "#d55e00"}] * 2
