"""How a picture of a sweep looks: the options that all share, and the line that belongs to each agent."""

import dataclasses
import itertools
import json
import math
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import cbook
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser

from rsjax.analysis.results import REGRET, named, select, values_at
from rsjax.core import InputError, RsjaxWarning, check_choice, check_number, unknown
from rsjax.core.checks import check_flag, check_keywords
from rsjax.sweep.arguments import bare
from rsjax.sweep.results_file import AGENT_ORDER, CHOSEN, configuration_of

Keywords = dict[str, Any]  # For one of Matplotlib's functions.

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
_STUDY = "agents_of_study"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Look:
    """The keywords that `regret`, `sensitivity`, `scaling`, `bound` and `set_size` take as `**look`.

    Attributes:
        only: The agents to draw. A bare label stands for all its settings.
        log: The logarithmic axes: "x", "y", "xy" or "none". Each picture has its own default.
        width: The figure's width in inches, from 2 to 50. Giving it also sets the type at 8 points.
        height: The height of each panel in inches. The figure adds what its text needs.
        fontsize: The size of titles and labels in points. Ticks and the legend are a tenth smaller.
        labels: What to write in place of the name of an agent, risk measure, problem, setting or variable.
        xlabel: The label of the horizontal axes.
        ylabel: The label of the vertical axes.
        title: A title for each panel. One text for several panels is the heading of the figure.
        legend_title: The legend's title, in place of the words on the intervals.
        math: Whether $...$ is mathematics in the texts given here. Names from the results are always plain text.
        styles: For an agent's name or label, Matplotlib's keywords for its line, such as ``{"color": "red"}``.
        crop: Whether to draw the first 36 panels, with a warning, where more would be an error.
    """

    only: str | Sequence[str] | None = None
    log: str | None = None
    width: float | None = None
    height: float | None = None
    fontsize: float | None = None
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    xlabel: str | None = None
    ylabel: str | None = None
    title: str | Sequence[str] | None = None
    legend_title: str | None = None
    math: bool = False
    styles: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    crop: bool = False

    def __post_init__(self) -> None:
        check_flag("math", self.math)
        check_flag("crop", self.crop)
        if self.log is not None:
            check_choice("log", self.log, ("x", "y", "xy", "none"))
        for name, least, most in [("width", 2, 50), ("height", 0.5, 20), ("fontsize", 4, 24)]:
            check_number(name, getattr(self, name), at_least=least, at_most=most, optional=True)
        for name in ("labels", "styles"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise InputError(f"{name} is {given!r}; give a mapping from names.")
        given = [self.xlabel, self.ylabel, self.legend_title]
        for text in [*self.labels.values(), *listed("title", self.title), *(t for t in given if t is not None)]:
            _check_text(text, self.math)
        for name, style in self.styles.items():
            try:
                to_rgba(Line2D([], [], **style).get_color())
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(f"the style of {name!r} is {style!r}, which is not that of a line: {error}") from None


def look_of(results: xr.Dataset, options: Keywords) -> tuple[xr.Dataset, Look]:
    """The results of the agents to draw, and the checked options."""
    check_keywords("option", Look, options)
    select(results, REGRET)
    look, known, study = Look(**options), _names(results), agents_of_study(results)
    for name in (name for name in (*look.labels, *look.styles) if name not in known):
        warnings.warn(f"a label or style is not used: {unknown('name', name, known)}", RsjaxWarning, stacklevel=3)
    labels = list(map(bare, study))  # An agent with one setting needs no brackets to tell it from others.
    whole = {
        name: look.labels[bare(name)] for name in study if bare(name) in look.labels and labels.count(bare(name)) == 1
    }
    if (only := named(results, "agent", listed("only", look.only))) and "agent" in results.dims:
        results = remembering(results).sel(agent=only)
    return results, dataclasses.replace(look, labels={**whole, **look.labels})


def listed(option: str, value: object) -> list[str]:
    """An option that holds one text, several or none, as a list."""
    texts = [] if value is None else [value] if isinstance(value, str) or not np.iterable(value) else list(value)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{option} is {value!r}; give a text or a list of texts.")
    return list(map(str, texts))


def _names(results: xr.Dataset) -> list[str]:
    """All that a label can rename, also in the parts of the study that a selection has left out."""
    names = [name for kind in ("agents", "risk", "problems") for name in configuration_of(results).get(kind, ())]
    names += [
        str(name) for values in results.coords.values() if values.dtype.kind in "OUT" for name in values_at(values)
    ]
    names += [*agents_of_study(results), *re.findall(r"(\w+)=", " ".join(names)), *map(str, results.variables)]
    return list(filter(None, dict.fromkeys([*map(bare, names), *names])))


def _check_text(text: object, math: bool) -> None:
    if not isinstance(text, str):
        raise InputError(f"a label is {text!r}; give text.")
    for line in text.split("\n") if math else ():
        if len(re.findall(r"(?<!\\)\$", line)) % 2:
            raise InputError(f"the label {text} has a $ with no partner; close the formula, or write \\$ for a dollar.")
        try:
            if cbook.is_math_text(line):
                MathTextParser("path").parse(line)
        except (ValueError, RecursionError) as error:
            reason = re.sub(r"^Parse\w*Exception: |\s*\(at char.*", "", str(error).strip().splitlines()[-1])
            raise InputError(
                f"the formula in the label {text} cannot be set: {reason}. Matplotlib's mathtext is a subset of TeX."
            ) from None


def line_styles() -> Iterator[Keywords]:
    """Keyword arguments for successive lines. Colour, dashes and marker all change."""
    return (_style(*divmod(number, len(_COLOURS))) for number in itertools.count())


def agent_styles(results: xr.Dataset, names: Iterable[str]) -> dict[str, Keywords]:
    """The line of each of these agents, whichever others are drawn with it.

    A name asks for one colour. The agents of the whole study choose in the order in which they joined it, and one that
    finds its colour in use takes the next. `names` may also stand for several settings each, as bare labels do.
    """
    study, names = agents_of_study(results), list(names)
    if not set(names) <= set(study):
        labels = dict.fromkeys(map(bare, study + names))
        study = [name for label in labels for name in [own for own in names if bare(own) == label] or [label]]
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
    listed = json.loads(results.attrs.get(_STUDY, "[]")) or stored.get(CHOSEN) or stored.get("agents", {})
    names = dict.fromkeys(map(str, [*listed, *values_at(results.agent)]))
    joined = list(enumerate(json.loads(results.attrs.get(AGENT_ORDER, "[]"))))[::-1]  # An edited agent is there twice.
    first = {bare(name): index for index, name in joined} | {name: index for index, name in joined}
    return sorted(names, key=lambda name: first.get(name, first.get(bare(name), math.inf)))


def remembering(results: xr.Dataset, first: Iterable[str] = ()) -> xr.Dataset:
    """Results whose agents keep their lines in any selection. Those in `first` choose their colours before the rest."""
    return results.assign_attrs({_STUDY: json.dumps(list(dict.fromkeys([*first, *agents_of_study(results)])))})


def _style(turn: int, colour: int) -> Keywords:
    """The line that uses a colour after `turn` others have. No two of the first 50 share both dashes and marker."""
    dashes = _DASHES[(colour + turn) % len(_DASHES)]
    marker = _MARKERS[(colour + 2 * turn + turn // len(_DASHES)) % len(_MARKERS)]
    return {"color": _COLOURS[colour], "linestyle": dashes, "marker": marker, "markevery": (0.1, 0.25), "markersize": 4}
