"""What every picture of a sweep shares: its legend, its colours, its texts and its file."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest

from rsjax import InputError, RsjaxWarning, analysis, plot
from tests.plot.studies import FIVE, RISKS, assert_clear, entries, legend_of, one_line, study

THIRTY = [f"learner-{number}[bonus={bonus}]" for number in range(10) for bonus in (0.01, 0.1, 1)]
MEAN = RISKS[:1]


def colours(results, **look):
    return {name: line.get_color() for name, line in entries(plot.regret(results, **look)).items()}


@pytest.mark.parametrize(("agents", "width"), [(FIVE, 3.3), (THIRTY, 3.3), (THIRTY, None)])
def test_the_legend_covers_nothing(agents, width):
    axes = plot.regret(study(agents, optimised={agents[1]: "mean"}, seeds=1), width=width)
    assert len(entries(axes)) == len(agents)
    assert_clear(axes)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_the_legend_covers_nothing_on_the_callers_axes(layout):
    ax = plt.subplots(figsize=(3.3, 2.5), layout=layout)[1]
    assert_clear(plot.regret(study(THIRTY[:12], MEAN, seeds=1), axes=ax))


def test_the_legend_covers_nothing_under_axes_that_were_placed_by_hand():
    ax = plt.figure(figsize=(4, 3)).add_axes((0.18, 0.1, 0.75, 0.8))
    assert_clear(plot.regret(study(FIVE, MEAN, seeds=1), axes=ax))


@pytest.mark.slow
def test_a_first_picture_loads_nothing_heavy_and_changes_no_setting(tmp_path):
    script = f"""
import sys, matplotlib
matplotlib.use("agg")
before = dict(matplotlib.rcParams)
import rsjax
from tests.plot.studies import study
rsjax.plot.save(rsjax.plot.regret(study()), {str(tmp_path / "a.png")!r})
assert not {{"scipy.stats", "matplotlib.backends.backend_pdf"}} & set(sys.modules)
assert dict(matplotlib.rcParams) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_a_figure_for_a_paper_that_is_higher_than_a_page_gives_a_warning():
    with pytest.warns(RsjaxWarning, match="inches high, which is more than a page"):
        plot.regret(study(["a"], MEAN, horizons=[1, 2], seeds=1), width=2, height=6)


def test_an_agent_keeps_its_colour():
    results = study(FIVE, MEAN, seeds=1)
    first = colours(results)
    assert len(set(first.values())) == 5
    assert colours(results, only=["rodi", "mine"]).items() < first.items()
    assert colours(results.sel(agent=["linear-cvar"])).items() < first.items()
    # The newcomer stands first in the file, and its name asks for the colour that "mine" has.
    grown = colours(study(["Mine", *FIVE], MEAN, seeds=1).assign_attrs(agent_order=json.dumps([*FIVE, "Mine"])))
    assert grown.items() > first.items()
    assert len(set(grown.values())) == 6


def test_a_bare_name_selects_and_renames_all_its_settings():
    axes = plot.regret(study(THIRTY[:6], MEAN), only="learner-1", labels={"learner-1": "Ours"}, log="xy")
    assert list(entries(axes)) == [f"Ours[bonus={bonus}]" for bonus in (0.01, 0.1, 1)]
    assert (axes[0].get_xscale(), axes[0].get_yscale()) == ("log", "log")


def test_a_label_replaces_the_whole_name_of_an_agent_with_one_setting():
    assert list(entries(plot.regret(study(["a[replan=1.1]"], MEAN), labels={"a": "Ours"}))) == ["Ours"]


def test_signs_mean_the_same_in_every_picture_and_do_not_overlap():
    results = study(FIVE, MEAN, optimised=dict.fromkeys(FIVE[1:], "mean") | {"mine": "unknown"}, size=lambda *_: 5)
    assert list(entries(plot.regret(results, only="rodi"))) == ["rodi (‡ optimises the mean)"]
    (ax,) = plot.regret(results, width=3.3)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == list("¶‡‡‡‡")
    boxes = [text.get_window_extent().shrunk(0.8, 0.8) for text in ax.texts]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_a_logarithmic_axis_names_the_agents_that_it_cannot_show():
    (ax,) = plot.regret(study(["a", "exact"], MEAN, size=lambda agent, _: 50 if agent == "a" else 1e-6), log="y")
    assert ax.get_ylim()[0] > 1
    assert one_line(ax.texts[0]) == "exact: 0 or less everywhere"


@pytest.mark.parametrize("picture", ["regret", "scaling", "sensitivity", "bound", "set_size"])
def test_every_legend_marks_another_objective(picture):
    names = [f"{label}[bonus={bonus}]" for label in "abc" for bonus in (1, 2)]
    objectives = dict(zip(names, np.repeat([RISKS[0], "mean", "unknown"], 2), strict=True))
    results = study(names, horizons=[2, 4] * (picture == "scaling"), optimised=objectives, seeds=1)
    results = results.assign(set_size=results.cumulative_regret, cumulative_width=results.cumulative_regret)
    texts = list(entries(getattr(plot, picture)(results, *["horizon"] * (picture == "scaling"))))
    for label, words in [
        ("a", "under entropic:-1: optimises cvar:0.2)"),
        ("b", " optimises the mean)"),
        ("c", " objective unknown)"),
    ]:
        own = [text for text in texts if text.split()[0].partition("[")[0] == label]
        assert own
        assert all(text.endswith(words) for text in own)


def test_a_long_legend_explains_its_signs_in_its_title():
    axes = plot.regret(study(THIRTY[:11], MEAN, optimised={THIRTY[3]: "mean"}, seeds=1))
    assert [text for text in entries(axes) if "‡" in text] == [f"{THIRTY[3]} ‡"]
    assert "‡ optimises the mean" in legend_of(axes).get_title().get_text()


@pytest.mark.parametrize("math", [False, True])
def test_only_the_users_labels_can_be_mathematics(math, tmp_path):
    axes = plot.regret(study(["_$x$", "b"], MEAN, seeds=1), labels={"b": r"$\beta$"}, math=math)
    with mpl.rc_context({"svg.fonttype": "none"}):
        plot.save(axes, tmp_path / "a.svg")
    picture = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert ">_$x$</text>" in picture
    assert (r">$\beta$</text>" in picture, "β" in picture) == (not math, math)


def test_a_pdf_has_truetype_fonts_and_the_width_asked_for(tmp_path):
    axes = plot.regret(study(FIVE[:1], MEAN), width=3.3)
    with mpl.rc_context({"pdf.fonttype": 3, "savefig.bbox": "tight"}):
        plot.save(axes, tmp_path / "a.pdf")
        axes[0].figure.savefig(tmp_path / "b.pdf")
        assert mpl.rcParams["pdf.fonttype"] == 3
    for name in "ab":
        content = (tmp_path / f"{name}.pdf").read_bytes()
        assert (b"/FontFile2" in content, b"/Type3" in content) == (True, False)
        assert b"/MediaBox [ 0 0 237.6 " in content
    with pytest.raises(InputError, match="exists"):
        plot.save(axes, tmp_path / "a.pdf")


def test_a_run_that_one_sweep_lacks_is_left_out():
    both = analysis.combine(study(["a"], MEAN), study(["b"], RISKS, seeds=3))
    with pytest.warns(RsjaxWarning, match="missing runs"):
        axes = plot.regret(both)
    assert [len(ax.lines) for ax in axes] == [2, 1]
    assert "3 to 6 seeds" in legend_of(axes).get_title().get_text()


@pytest.mark.parametrize(
    ("look", "message"),
    [
        ({"widht": 3}, "width"),
        ({"width": 0}, "width is 0"),
        ({"log": "z"}, "unknown log"),
        ({"only": "mien"}, "mine"),
        ({"xlabel": r"$\nosuch$", "math": True}, "cannot be set"),
        ({"xlabel": "5 $", "math": True}, "no partner"),
        ({"styles": {"mine": {"color": "nosuch"}}}, "the style of 'mine'"),
        ({"title": ["a", "b", "c"]}, "has 2 panels"),
    ],
)
def test_bad_options_are_refused(look, message):
    with pytest.raises(InputError, match=message):
        plot.regret(study(), **look)
