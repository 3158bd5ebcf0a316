import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats

import rsjax
from rsjax import analysis
from rsjax.analysis.formats import digits, latex_text
from rsjax.analysis.tables import against
from tests.analysis.made import made

LUCK, NOISE = np.random.default_rng(0).uniform(100, 200, 12), np.random.default_rng(1).normal(size=(4, 12))
AWKWARD = ["a_b%c&d", "#$x${}", "~^\\input", "[1]<2>|3", "*τ=λ é", '--"!`']


def marks(results, **options):
    frame = analysis.table(results, **options).frame
    return "".join("b" if row.best else "t" if row.tied else "." for row in frame.itertuples())


def test_the_p_values_are_those_of_paired_t_tests_under_holms_correction():
    final = LUCK + NOISE[:3] + [[0], [0.5], [3]]
    raw = [scipy.stats.ttest_rel(final[i], final[j]).pvalue for i, j in [(1, 2), (0, 2), (0, 1)]]
    assert raw == sorted(raw)
    frame = analysis.table(made(final, "abc")).frame
    assert frame.p_value.tolist() == pytest.approx([1, max(raw[2], 2 * raw[1]), max(3 * raw[0], 2 * raw[1])])
    assert marks(made(final, "abc")) == "bt."  # Unpaired, the luck would hide a difference of 3.


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_equal_agents_are_told_from_the_best_in_at_most_one_table_of_twenty(draw):
    finals = getattr(np.random.default_rng(0), draw)(size=(600, 5, 1, 10))
    leaders = finals.mean((2, 3)).argmin(1)
    assert np.mean([against(final, leader)[1].any() for final, leader in zip(finals, leaders, strict=True)]) <= 0.05
    ranked = np.take_along_axis(finals[:, :, 0], finals.mean(-1).argsort(1), 1)
    uncorrected = scipy.stats.ttest_1samp(ranked[:, 1:] - ranked[:, :1], 0, axis=-1).pvalue < 0.05
    assert uncorrected.any(1).mean() > 0.15


def test_over_instances_the_pairs_are_the_instances():
    final = np.repeat((LUCK + NOISE[:2] + [[0], [0.3]])[:, :, None, None], 200, 3)
    results = made(final, problems=[f"p{i}" for i in range(12)]).assign_attrs(instances=12)
    expected = scipy.stats.ttest_rel(*final[..., 0, 0]).pvalue
    assert analysis.table(results).frame.p_value.min() == pytest.approx(expected)


def test_the_best_value_is_the_highest_and_a_diagnostic_has_no_best_unless_told():
    results = made(LUCK + NOISE[:2] + [[0], [9]])
    results = results.assign(monte_carlo_value=results.cumulative_regret, size=results.cumulative_regret)
    assert (marks(results), marks(results, variable="monte_carlo_value")) == ("b.", ".b")
    assert (marks(results, variable="size"), marks(results, variable="size", better="higher")) == ("..", ".b")
    with pytest.raises(rsjax.InputError, match="better"):
        analysis.table(results, better="more")


def test_exact_ties_certain_differences_and_one_seed():
    assert marks(made([[0, 0, 0], [0, 0, 0], [1, 1, 1]], "abc")) == "bb."
    alone = analysis.table(made([[1], [2]]))
    assert "One seed allows no test" in alone.caption
    assert re.search(r"\| a +\| \*\*1\*\* +\|\n\| b +\| 2 +\|", alone.to_markdown())


def test_a_failed_run_shows_as_nan_and_is_never_the_best():
    results = made(LUCK + NOISE[:3] + [[0], [9], [20]], "abc")
    results.cumulative_regret[0, 0, 0, 3, -1] = np.nan
    assert marks(results) == ".b."
    assert re.search(r"NaN means.*\| a +\| NaN ", analysis.table(results).to_markdown(), re.S)


@pytest.mark.parametrize(
    ("mean", "error", "shown", "power"),
    [
        (12345.6, 789.1, ["12346", "789"], 0),
        (0.51234, 0.00996, ["0.512", "0.010"], 0),
        (-0.001, 1.26, ["0.0", "1.3"], 0),
        (500.00001, 1e-6, ["500", "0"], 0),
        (0, 0, ["0", "0"], 0),
        (2.34567, np.nan, ["2.346"], 0),
        (3.21e9, 4.5e7, ["3.210", "0.045"], 9),
    ],
)
def test_the_error_decides_the_digits(mean, error, shown, power):
    assert digits(mean, error) == (shown, power)


def test_every_format_shows_the_settings_and_the_objective_in_the_column_that_they_concern():
    results = made([[1, 2], [7, 9]], risks=["mean", "cvar:0.1"], optimised=[["cvar:1"] * 2, ["mean", "cvar:0.1"]])
    chosen = ("agent", "problem", "risk"), [[["", ""]], [["bonus=1", "bonus=3"]]]
    table = analysis.table(results.assign(chosen=chosen))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.to_markdown().splitlines()[-2:]]
    assert rows == [
        ["a", "**1.50 ± 0.50**", "**1.50 ± 0.50** (optimises the mean)"],
        ["b", "8.0 ± 1.0 (bonus=1)", "8.0 ± 1.0 (bonus=3)"],
    ]
    for text in (table.to_latex(), table._repr_html_()):
        assert re.findall(r"optimises the mean|bonus=\d", text) == ["optimises the mean", "bonus=1", "bonus=3"]


def test_labels_are_not_markup_in_markdown_or_html():
    table = analysis.table(made([[1, 2], [2, 4]], ["a|b*c*", "<script>\n$x$"]))
    assert [line.split(" | ")[0].strip("| ") for line in table.to_markdown().splitlines()[-2:]] == [
        r"a\|b\*c\*",
        r"\<script\> \$x\$",
    ]
    assert "<script>" not in table._repr_html_()


def test_a_character_that_latex_lacks_is_shown_by_its_code():
    with pytest.warns(rsjax.RsjaxWarning, match="U.4E2D"):
        assert latex_text("中") == r"\ensuremath{<}U+4E2D\ensuremath{>}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_long_table_with_awkward_labels_compiles_and_fits_its_pages(tmp_path):
    results = made(np.arange(12).reshape(6, 2), AWKWARD, AWKWARD[:5], ["cvar:0.1", "oce:my_%"])
    body = analysis.table(results.assign(chosen=("agent", AWKWARD))).to_latex()
    (tmp_path / "t.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}", "ascii")
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode()
    assert not re.search("Missing character|Float too large", (tmp_path / "t.log").read_text("latin-1"))
    assert body.count(r"\pm") == 1 + 6 * 5 * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.filterwarnings("ignore:LaTeX's standard fonts lack")
def test_any_character_compiles_without_a_package(tmp_path):
    body = "\n\n".join(latex_text(f"a{chr(code)}b") for code in range(0x2300))
    (tmp_path / "t.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}", "ascii")
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode()
    assert "Missing character" not in (tmp_path / "t.log").read_text("latin-1")
