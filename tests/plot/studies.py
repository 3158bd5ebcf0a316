"""Results made by hand, and checks of where things lie in a figure."""

import itertools
import json

import numpy as np
import xarray as xr
from matplotlib.text import Text

from rsjax.sweep.results_file import RUN_DIMENSIONS

FIVE = ["mine", "ucbvi", "cvar-ucbvi", "rodi", "linear-cvar"]
RISKS = ["cvar:0.2", "entropic:-1"]


def study(agents=FIVE, risks=RISKS, horizons=(), *, optimised=None, size=None, seeds=6):
    """Results in which an agent's final regret is about `size(agent, horizon)`. `optimised` maps an agent to a SPEC."""
    problems = [f"river[horizon={horizon}]" for horizon in horizons] or ["river"]
    size = size or (lambda agent, horizon: (1 + agents.index(agent)) * horizon)
    finals = np.array([[size(agent, horizon) for horizon in horizons or [10]] for agent in agents], float)
    luck = np.random.default_rng(0).uniform(0.8, 1.2, (len(agents), len(problems), len(risks), seeds, 1))
    episodes = np.arange(5000, 100_001, 5000)
    optimum = ("problem", "risk"), np.ones((len(problems), len(risks)))
    variables = {
        "cumulative_regret": (RUN_DIMENSIONS, finals[:, :, None, None, None] * luck * (episodes / episodes[-1]) ** 0.5),
        "optimum_lower": optimum,
        "optimum_upper": optimum,
        "lipschitz": optimum,
        "rounding_error": ("problem", np.zeros(len(problems))),
        "optimised": (("agent", "risk"), [[(optimised or {}).get(agent, risk) for risk in risks] for agent in agents]),
    }
    labels = {"agent": agents, "problem": problems, "risk": risks, "seed": range(seeds), "episode": episodes}
    labels["label"] = "agent", [agent.partition("[")[0] for agent in agents]
    if horizons:
        labels |= {"horizon": ("problem", list(horizons)), "variant": ("problem", [f"horizon={h}" for h in horizons])}
    described = {"agents": dict.fromkeys(agents, ""), "problems": dict.fromkeys(problems, ""), "episodes": 100_000}
    return xr.Dataset(
        variables, labels, {"configuration": json.dumps(described), "dtype": "float32", "format_version": 1}
    )


def legend_of(axes):
    (legend,) = axes[0].figure.legends or filter(None, (ax.get_legend() for ax in axes))
    return legend


def entries(axes):
    """Each text of the legend on one line, with its handle."""
    legend = legend_of(axes)
    return {one_line(text): handle for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)}


def one_line(text):
    return " ".join(text.get_text().split())


def assert_clear(axes, least=0.9):
    """The legend covers no panel and none of its text, all lies inside the figure, and no panel is crushed."""
    figure = axes[0].figure.figure
    figure.draw_without_rendering()
    legend = legend_of(axes).get_window_extent()
    boxes = [legend, *(heading.get_window_extent() for heading in figure.texts)]
    for ax in figure.axes:
        low, high = ax.get_xlim()
        ticks = [text for text in ax.get_xticklabels() if low <= text.get_position()[0] <= high]
        texts = [
            ax.title,
            ax.xaxis.label,
            ax.yaxis.label,
            *ticks,
            *(text for text in ax.texts if "\n" in text.get_text()),
        ]
        boxes += [ax.bbox, *(Text.get_window_extent(text) for text in texts if text.get_text())]
    for box in boxes:
        assert figure.bbox.padded(0.5).contains(box.x0, box.y0)
        assert figure.bbox.padded(0.5).contains(box.x1, box.y1)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert min(min(ax.bbox.size) for ax in axes) >= least * figure.dpi
