"""Lines that differ in greyscale, the one that belongs to each agent, and their intervals."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from rsjax.analysis.samples import bootstrap
from rsjax.sweep.names import AGENT_ORDER, CHOSEN
from rsjax.sweep.request.grid import bare
from rsjax.sweep.results.outline import configuration_of

# Okabe and Ito's colours, in an order that alternates dark and light, and then brown, grey and violet.
_COLOURS = [
    "#000000", "#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#7A4A12", "#808080", "#7B2FBE",
]  # fmt: skip
_DASHES = ["-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))]
_MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*", "<", ">"]
# The agents that are most often compared never ask for the same colour.
_RESERVED = [
    "linearcvar", "optimisticmdp", "lsviucb", "ucbvi", "cvarucbvi", "rodi", "rsvi2", "posteriorsampling", "uniform",
]  # fmt: skip
_MOST_POINTS = 200
_STUDY = "agents_of_study"


def line_styles() -> Iterator[dict[str, Any]]:
    """Keyword arguments for successive lines. Colour, dashes and marker all change."""
    return (_style(*divmod(number, len(_COLOURS))) for number in itertools.count())


def agent_styles(results: xr.Dataset, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The line of each of these agents, whichever others are drawn with it.

    A name asks for one colour. The agents of the whole study choose in the order in which they joined it, and one that
    finds its colour in use takes the next. `names` may also stand for several settings each, as bare labels do.
    """
    study, names = agents_of_study(results), list(names)
    if not set(names) <= set(study):
        stand_ins: dict[str, list[str]] = {}
        for name in names:
            stand_ins.setdefault(bare(name), []).append(name)
        study = [name for label in dict.fromkeys(map(bare, study + names)) for name in stand_ins.get(label, [label])]
    uses, styles = np.zeros(len(_COLOURS), int), {}
    for name in study:
        word = re.sub(r"[\W_]", "", bare(name)).lower()
        wish = _RESERVED.index(word) if word in _RESERVED else zlib.crc32(word.encode()) % len(uses)
        colour = (wish + int(np.roll(uses, -wish).argmin())) % len(uses)
        styles[name] = _style(int(uses[colour]), colour)
        uses[colour] += 1
    return {name: styles[name] for name in names}


def agents_of_study(results: xr.Dataset) -> list[str]:
    """Every agent of the sweep, in the order in which they joined it. The attributes outlast a selection."""
    stored = configuration_of(results)
    listed = json.loads(results.attrs.get(_STUDY, "[]")) or stored.get(CHOSEN, stored.get("agents", ()))
    names = dict.fromkeys(map(str, [*listed, *np.ravel(results.agent).tolist()]))
    joined = list(enumerate(json.loads(results.attrs.get(AGENT_ORDER, "[]"))))[::-1]  # An edited agent is there twice.
    first = {bare(name): place for place, name in joined} | {name: place for place, name in joined}
    return sorted(names, key=lambda name: first.get(name, first.get(bare(name), math.inf)))


def remembering(results: xr.Dataset, first: Iterable[str] = ()) -> xr.Dataset:
    """Results whose agents keep their lines in any selection. Those in `first` choose their colours before the rest."""
    return results.assign_attrs({_STUDY: json.dumps(list(dict.fromkeys([*first, *agents_of_study(results)])))})


def _style(turn: int, colour: int) -> dict[str, Any]:
    """The line that uses a colour after `turn` others have. No two of the first 50 share both dashes and marker."""
    return {
        "color": _COLOURS[colour],
        "linestyle": _DASHES[(colour + turn) % len(_DASHES)],
        "marker": _MARKERS[(colour + 2 * turn + turn // len(_DASHES)) % len(_MARKERS)],
        "markevery": (0.1, 0.25),
        "markersize": 4,
    }


def thinned(values: xr.DataArray) -> xr.DataArray:
    """At most 200 of the recorded episodes. Half are spaced for a linear axis, and half for a logarithmic one."""
    count, half = values.sizes["episode"], _MOST_POINTS // 2
    if count <= _MOST_POINTS:
        return values
    spaced = np.r_[np.linspace(1, count, half), np.geomspace(1, count, half)]
    return values.isel(episode=np.unique(spaced.round().astype(int)) - 1)


def band(ax: Axes, episodes: Any, rows: np.ndarray, interval: Any = None, **style: Any) -> Line2D:
    """Draw the mean of `rows` [samples, episodes] with its 95% bootstrap band, or `interval`. Return the line."""
    mean, low, high = bootstrap(rows) if interval is None else (rows.mean(0), *interval)
    if len(mean) < 3:
        style["markevery"] = None
    (line,) = ax.plot(episodes, mean, **style)
    ax.fill_between(episodes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def bars(ax: Axes, x: Any, columns: Sequence[np.ndarray], **style: Any) -> Line2D:
    """Draw the mean of each column of samples as a point, with a bar for its 95% bootstrap interval."""
    if len(set(map(len, columns))) == 1:
        mean, low, high = bootstrap(np.stack(columns, 1))
    else:
        mean, low, high = np.transpose([bootstrap(column) for column in columns])
    style["markevery"] = None
    (line,) = ax.plot(x, mean, **style)
    ax.vlines(x, low, high, color=line.get_color(), linewidth=0.8)
    return line
