"""The options that all pictures of a sweep share."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import cbook
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser

from rsjax.analysis.samples import select
from rsjax.analysis.selection import agents_named
from rsjax.core import InputError, RsjaxWarning, check_choice, check_number, unknown
from rsjax.core.checks import check_flag, check_keywords
from rsjax.plot.style import agents_of_study, remembering
from rsjax.sweep.request.grid import bare
from rsjax.sweep.results.outline import configuration_of

LOGS = ("x", "y", "xy", "none")
_SIZES = {"width": (2, 50), "height": (0.5, 20), "fontsize": (4, 24)}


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
            check_choice("log", self.log, LOGS)
        for name, (least, most) in _SIZES.items():
            if (size := getattr(self, name)) is not None:
                check_number(name, size, at_least=least, at_most=most)
        for name in ("labels", "styles"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise InputError(f"{name} is {given!r}; give a mapping from names.")
        given = [self.xlabel, self.ylabel, self.legend_title]
        for text in [*self.labels.values(), *listed("title", self.title), *(t for t in given if t is not None)]:
            _check_text(text, self.math)
        for name, style in self.styles.items():
            _check_style(name, style)


def look_of(results: xr.Dataset, options: Mapping[str, Any]) -> tuple[xr.Dataset, Look]:
    """The results of the agents to draw, and the checked options."""
    check_keywords("option", Look, options)
    look = Look(**options)
    select(results, "cumulative_regret")
    known = _names(results)
    for name in (name for name in (*look.labels, *look.styles) if name not in known):
        warnings.warn(f"a label or style is not used: {unknown('name', name, known)}", RsjaxWarning, stacklevel=3)
    study = agents_of_study(results)
    settings = Counter(map(bare, study))  # An agent with one setting needs no brackets to tell it from others.
    whole = {name: look.labels[bare(name)] for name in study if bare(name) in look.labels and settings[bare(name)] == 1}
    look = dataclasses.replace(look, labels={**whole, **look.labels})
    if (names := agents_named(results, listed("only", look.only))) and "agent" in results.dims:
        results = remembering(results).sel(agent=names)
    return results, look


def listed(option: str, value: Any) -> list[str]:
    """An option that holds one text, several or none, as a list."""
    texts = [] if value is None else [value] if isinstance(value, str) or not np.iterable(value) else list(value)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{option} is {value!r}; give a text or a list of texts.")
    return texts


def plain(look: Look, text: str) -> str:
    """Text that is not the user's label, safe to stand beside one that may hold mathematics."""
    return text.replace("$", r"\$") if look.math else text


def renamed(look: Look, name: str, default: str | None = None) -> str:
    """What is written for a name. An agent's or a problem's settings follow the label of its bare name."""
    if name in look.labels:
        return look.labels[name]
    if (label := bare(name)) in look.labels:
        return look.labels[label] + plain(look, name.removeprefix(label))
    return plain(look, name if default is None else default)


def _names(results: xr.Dataset) -> list[str]:
    """All that a label can rename, also in the parts of the study that a selection has left out."""
    stored = configuration_of(results)
    names = [
        *agents_of_study(results),
        *(name for kind in ("agents", "risk", "problems") for name in stored.get(kind, ())),
    ]
    for values in results.coords.values():
        names += np.ravel(values).tolist() if values.dtype.kind in "OUT" else []
    settings = re.findall(r"(\w+)=", " ".join(map(str, names)))
    return list(
        filter(None, dict.fromkeys([*map(bare, map(str, names)), *names, *settings, *map(str, results.variables)]))
    )


def _check_text(text: Any, math: bool) -> None:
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


def _check_style(name: str, style: Any) -> None:
    try:
        to_rgba(Line2D([], [], **style).get_color())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the style of {name!r} is {style!r}, which is not that of a line: {error}") from None
