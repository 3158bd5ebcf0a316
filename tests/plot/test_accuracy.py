"""What the pictures say of a regret that is not exact, and of a rounded problem."""

from functools import partial

import numpy as np
import pytest

from rsjax import plot
from tests.analysis.made import rounded, with_error
from tests.plot.studies import assert_clear, entries, one_line, study

SIZES = {"rodi[bonus=1]": 10, "rodi[bonus=2]": 11, "rodi[bonus=4]": 40}
STUDY = study(list(SIZES), ["cvar:0.2"], (2, 4), size=lambda agent, horizon: SIZES[agent] * horizon)
STUDY = STUDY.assign(set_size=STUDY.cumulative_regret, cumulative_width=STUDY.cumulative_regret * 2)
PICTURES = [plot.regret, plot.bound, plot.sensitivity, partial(plot.scaling, coordinate="horizon")]


@pytest.mark.parametrize("draw", [*PICTURES, plot.set_size])
def test_each_picture_gives_the_error_and_the_rounding_of_its_panels(draw):
    axes = draw(rounded(with_error(STUDY, [0, 2.01, 1]), np.nan, 0.25), width=3.3)
    assert ("(regret error ≤ 2.1)" in one_line(axes[-1].title)) == (draw is not plot.set_size)
    assert "(rewards rounded to multiples of 0.25" in one_line(axes[-1].title)
    assert not any("rounded" in one_line(ax.title) for ax in axes[:-1])
    assert_clear(axes)


@pytest.mark.slow
@pytest.mark.parametrize("draw", PICTURES)
def test_an_error_of_0_or_with_no_bound_changes_no_pixel(draw):
    def pixels(results):
        canvas = draw(results, width=3.3)[0].figure.canvas
        canvas.draw()
        return bytes(canvas.buffer_rgba())

    assert pixels(rounded(with_error(STUDY, [0, np.inf, 0]), np.nan, np.nan)) == pixels(STUDY)


def test_the_outline_is_at_the_distance_of_the_error_and_has_its_own_entry():
    results = with_error(STUDY, 3).isel(agent=[0], problem=[0])
    (ax,) = axes = plot.regret(results)
    x, y = ax.collections[-1].get_paths()[0].vertices.T
    mean = float(results.cumulative_regret[..., -1].mean())
    assert np.unique(y[x == x.max()]) == pytest.approx([mean - 3, mean + 3])
    assert "± regret error (a proved bound)" in entries(axes)
    assert "error" not in one_line(plot.regret(results, variable="set_size")[0].title)
    assert "error" not in one_line(plot.bound(results.assign(cumulative_class_regret=results.set_size))[0].title)


@pytest.mark.parametrize(("error", "ringed"), [(0.01, [1]), (5, [1, 2])])
def test_settings_within_the_error_of_the_best_are_ringed_too(error, ringed):
    (ax,) = axes = plot.sensitivity(with_error(STUDY, error).isel(problem=[0]))
    assert ax.lines[-1].get_xdata().tolist() == ringed
    assert ("best mean" in entries(axes)) == (ringed == [1])
