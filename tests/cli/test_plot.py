"""`rsjax plot` on a tuned study of several horizons."""

import matplotlib as mpl
import pytest

import rsjax
from tests.cli.test_run import call
from tests.plot.studies import entries

STUDY = """
episodes = 30
seeds = 2
risk = "cvar:0.5"
[tune]
seeds = 2
[env]
source = "random-tabular"
horizon = {sweep = [1, 2]}
params = {states = 2, actions = 2}
[agents.a]
kind = "ucbvi"
bonus = {sweep = [1, 0.01, 0.1]}
"""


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
    assert {path.stem for path in tuned.glob("*.png")} == {"regret", "sensitivity", "scaling-horizon"}

    results = rsjax.open_results(tuned)
    axes = rsjax.plot.sensitivity(results)
    trials = rsjax.open_results(tuned / "tuning").cumulative_regret[..., -1].mean("seed").sortby("bonus")
    assert list(entries(axes)) == ["a († optimises the mean)", "chosen"]
    for problem, ax in enumerate(axes):
        line, ring = ax.lines
        assert line.get_ydata() == pytest.approx(trials.values[:, problem, 0])
        assert f"bonus={ring.get_xdata().item():g}" == results.chosen.values[0, problem, 0]
    mpl.pyplot.close(axes[0].figure)

    words = [other, "--all", "--out", tmp_path / "paper" / "fig.svg", "--width", 3.3, "--label", "a", "Ours"]
    assert plot(*words).exit_code == 0
    pictures = {path.stem: path.read_text(encoding="utf-8") for path in (tmp_path / "paper").iterdir()}
    assert set(pictures) == {"fig-regret", "fig-sensitivity", "fig-scaling-horizon"}
    assert all('width="237.6pt"' in text and ">Ours († optimises" in text for text in pictures.values())
    assert "optimises nothing" in pictures["fig-scaling-horizon"]
    assert "--overwrite" in plot(*words).stderr
    assert "only one of" in plot(*words, "--sensitivity").stderr
    assert "picture format" in plot("--out", tmp_path / "a.gif").stderr
