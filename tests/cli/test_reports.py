import pandas as pd
import pytest
from click.testing import CliRunner

from rsjax.cli import main
from tests.analysis.made import made

RISKS = ["mean", "cvar:0.1"]


@pytest.fixture
def folders(tmp_path):
    ours = made([[1, 2, 3]], ["mine"], "pq", RISKS)
    theirs = made([[5, 7]], ["rodi[bonus=1]"], "pq", RISKS, optimised=[["entropic:0"] * 2])
    for name, results in {"ours": ours, "theirs": theirs}.items():
        (tmp_path / name).mkdir()
        results.assign_coords(horizon=("problem", [2.0, 4.0])).to_netcdf(
            tmp_path / name / "results.nc", engine="h5netcdf"
        )
    return tmp_path / "ours", tmp_path / "theirs"


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize("options", [[], ["--exponent"], ["--scaling", "horizon"], ["--compare", "mine", "rodi"]])
def test_each_report_of_two_folders_marks_the_objective_under_its_risk_alone(folders, options):
    outcome = call("summary", *folders, *options)
    marked = [line for line in outcome.stdout.splitlines() if "optimises the mean" in line]
    assert marked
    assert all("cvar:0.1" in line and "rodi[bonus=1]" in line for line in marked)
    assert "warning: missing" in outcome.stderr
    assert "NaN" not in outcome.stdout


def test_a_comparison_names_its_agents(folders):
    assert call("summary", *folders, "--compare", "mine", "rodi").stdout.startswith("mine less rodi[bonus=1], in ")


def test_an_exponent_that_cannot_be_fitted_is_explained(tmp_path):
    made([[0, 0], [1, 2]]).to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    assert "note: an exponent needs" in call("summary", tmp_path, "--exponent").stdout
    assert "an exponent needs" not in call("summary", tmp_path, "--exponent", "--agent", "b").stdout


def test_every_statistic_has_the_caveats_of_the_summary_and_several_have_them_once(tmp_path):
    results = made([[1, 2], [2, 3]], problems=["p[horizon=2]", "p[horizon=4]"])
    results = results.assign(optimum_upper=2 * results.optimum_upper).assign_coords(horizon=("problem", [2, 4]))
    results.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    statistics = ["--compare", "a", "b"], ["--exponent"], ["--scaling", "horizon"]
    for options in [[], *statistics, [word for each in statistics for word in each]]:
        text = call("summary", tmp_path, *options).stdout
        assert (text.count("fewer than 8 samples"), text.count("is only bracketed")) == (1, 1)


def test_standard_output_holds_only_the_table(folders):
    outcome = call("summary", *folders, "--latex")
    lines = outcome.stdout.splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{table}", r"\end{table}")
    assert outcome.stderr.startswith("warning:")
    assert call("summary", *folders, "--markdown").stdout.count("| mine ") == 2


def test_the_filters_select_for_the_summary_and_the_export(folders, tmp_path):
    filters = ["--agent", "rodi", "--risk", "cvar:.1", "--problem", "q"]
    *lines, note = call("summary", *folders, *filters).stdout.splitlines()
    assert (len(lines), note) == (3, "note: with fewer than 8 samples, a bootstrap interval is too narrow.")
    assert call("export", *folders, *filters, "--out", tmp_path / "part.csv").exit_code == 0
    rows = pd.read_csv(tmp_path / "part.csv")
    assert rows.cumulative_regret.tolist() == [2.5, 5, 3.5, 7]
    assert set(rows.agent + rows.problem + rows.risk) == {"rodi[bonus=1]qcvar:0.1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--latex", "--markdown"], "one table alone"),
        (["--latex", "--exponent"], "one table alone"),
        (["--better", "lower"], "add --latex"),
        (["--agent", "rody"], "Did you mean 'rodi'"),
        (["--risk", "cvar:0.2"], "unknown risk"),
        (["--scaling", "states"], "choices are: horizon"),
        (["nowhere"], "nowhere does not exist"),
    ],
)
def test_mistakes_are_refused(folders, options, message):
    outcome = call("summary", *folders, *options)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
