import numpy as np
import pytest
from matplotlib.figure import Figure

import rsjax
from rsjax import Distribution, InputError, bellman, envs, io, plot
from rsjax.mdp import Labels, from_outcomes

# The history example, with its rewards shown as costs and with ids that are not valid mathtext.
COSTS = envs.history_matters().replace(labels=Labels(("start", "$\\x$", "end"), ("_hold", "$\\y$"), "cost"))


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def boxes(ax):
    """For each action, the (left, right, line) of its boxes."""
    extents = [[path.get_extents() for path in part.get_paths()] for part in ax.collections]
    return [[(box.x0, box.x1, round(box.intervaly.mean())) for box in part] for part in extents]


def test_a_solutions_distribution_is_drawn_in_costs(ax):
    assert plot.distribution(rsjax.solve(COSTS, "cvar:0.1"), ax=ax) is ax
    bars = {round(bar.get_center()[0]): bar.get_height() for bar in ax.patches}
    assert bars == pytest.approx({-15000: 0.09, -5000: 0.88, 15000: 0.03})
    assert (legend(ax), ax.get_xlabel()) == (["mean: -5300", "cvar:0.1: 1000"], "total cost")


def test_many_returns_are_binned_evenly(ax):
    plot.distribution(Distribution(0.01 * np.arange(990), np.full(990, 1 / 990)), ax=ax)
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([1 / 66] * 66)


def test_a_point_mass_is_one_bar(ax):
    assert [bar.get_height() for bar in plot.distribution(Distribution([0], [1]), ax=ax).patches] == [1]


def test_several_distributions_are_cumulative_curves(ax):
    plot.distribution({"$\\z$": Distribution([0, 1], [0.25, 0.75]), "_b": Distribution([2], [1])}, ax=ax)
    assert (ax.lines[0].get_ydata().tolist(), legend(ax)) == ([0, 0.25, 1, 1], ["$\\z$", "_b"])


def test_the_policy_is_shown_at_the_step_where_history_matters(ax):
    plot.policy(COSTS, rsjax.solve(COSTS, "cvar:0.1").policy, ax=ax)
    assert boxes(ax) == [[(-7500, -2500, 0)], [(2500, 7500, 0)]]
    assert (legend(ax), ax.get_xlabel()) == (["_hold", "$\\y$"], "cost so far")
    assert ax.get_title() == "The action after 1 of 2 steps"


def test_a_markov_policy_is_shown_over_steps_by_its_likeliest_action(ax):
    plot.policy(COSTS, io.markov_policy(COSTS, {"$\\x$": {"_hold": 0.25, "$\\y$": 0.75}}), ax=ax)
    assert boxes(ax) == [[(-0.5, 0.5, 0)], [(0.5, 1.5, 1)]]
    assert "likeliest" in ax.get_title()


def test_many_actions_get_a_colour_bar(ax):
    order = np.arange(12)
    mdp = from_outcomes(order, order, order + 1, order * 0 + 1, order * 0, horizon=12)
    plot.policy(mdp, io.markov_policy(mdp, {}), ax=ax)
    assert (ax.collections[0].get_array().tolist(), len(ax.figure.axes)) == (order.tolist(), 2)


def test_a_policy_that_starts_in_a_terminal_state_is_an_empty_picture(ax):
    with pytest.warns(rsjax.RsjaxWarning, match="ends at once"):
        mdp = rsjax.load(COSTS, start="end")
    assert not plot.policy(mdp, io.markov_policy(mdp, {}), ax=ax).collections


def test_the_frontier_is_drawn_in_costs(ax):
    plot.frontier(bellman.frontier(COSTS, 0.1), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[8000, -16300], [5000, -14800], [1000, -5300]])
    assert ax.get_ylabel() == "mean total cost"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.distribution([1, 2]), "give a Distribution"),
        (lambda: plot.distribution({}), "at least one distribution"),
        (lambda: plot.frontier(COSTS), "bellman.frontier"),
        (lambda: plot.policy(COSTS, None, step=2), "step is 2"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(InputError, match=message):
        draw()
