"""The final regret against an agent's setting, and against a coordinate of the problem."""

import numpy as np
import pytest

from rsjax import InputError, plot
from tests.plot.studies import RISKS, assert_clear, entries, one_line, study


def points(ax):
    """The points of the lines that stand for agents, and those of the rings."""
    lines = [(line.get_xydata().tolist(), line.get_linestyle() == "None") for line in ax.lines]
    return [xy for xy, ring in lines if not ring], [xy for xy, ring in lines if ring]


def test_a_plain_sweep_rings_its_best_mean_and_holds_the_other_settings_there():
    sizes = {f"a[bonus={b},ridge={r}]": abs(b - 0.1) + 1 / r for b in (1, 0, 0.1) for r in (1, 2)}
    results = study([*sizes, "b"], RISKS[:1], size=lambda agent, _: sizes.get(agent, 1), seeds=200)
    means = results.cumulative_regret[..., -1].mean("seed").squeeze().to_series()
    bonus, ridge = axes = plot.sensitivity(results, width=3.3)
    assert list(entries(axes)) == ["a", "best mean"]
    np.testing.assert_allclose(points(bonus)[0], [[[b, means[f"a[bonus={b},ridge=2]"]] for b in (0, 0.1, 1)]])
    np.testing.assert_allclose(points(ridge)[0], [[[r, means[f"a[bonus=0.1,ridge={r}]"]] for r in (1, 2)]])
    assert [points(ax)[1][0][0][0] for ax in axes] == [0.1, 2]
    assert (bonus.get_xscale(), one_line(ridge.texts[0])) == ("symlog", "a: at bonus=0.1")
    assert_clear(axes)


def test_settings_that_are_texts_stand_side_by_side():
    (ax,) = plot.sensitivity(study(["a[bound=hoeffding]", "a[bound=bernstein]"], RISKS[:1]))
    assert [text.get_text() for text in ax.get_xticklabels()] == ["hoeffding", "bernstein"]


def test_scaling_draws_the_means_and_states_the_slope_of_their_logarithms():
    horizons, powers = [2, 4, 8, 16], {"a": 1.5, "b": -0.5}
    results = study([*powers, "c"], RISKS[:1], horizons, size=lambda agent, h: h ** powers.get(agent, -np.inf))
    (ax,) = axes = plot.scaling(results, "horizon", width=3.3)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    means = results.cumulative_regret.values[..., 0, :, -1].mean(-1)
    for line, mean, name in zip(ax.lines, means, powers, strict=False):
        np.testing.assert_allclose(line.get_xydata(), np.c_[horizons, mean])
        slope = np.polyfit(np.log(horizons), np.log(mean), 1)[0]
        assert f"{name}: {slope:.2f} (".replace("-", "−") in one_line(ax.texts[0])
    assert "c: none, as it is 0 at 2" in one_line(ax.texts[0])
    assert_clear(axes)


def test_what_was_not_swept_is_refused():
    with pytest.raises(InputError, match="no agent here has several values"):
        plot.sensitivity(study())
    with pytest.raises(InputError, match="horizon"):
        plot.scaling(study(horizons=[2, 4]), "horizn")
