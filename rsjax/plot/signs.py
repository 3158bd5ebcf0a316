"""The signs of the curves whose agents optimised something other than their panel's risk measure."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from rsjax.analysis.objectives import UNKNOWN
from rsjax.plot.look import Look, plain, renamed

# A sign means the same in every picture. The dagger is left to the tables.
_SYMBOLS, _OTHER = {"optimises the mean": "‡", "optimises nothing": "§", UNKNOWN: "¶"}, "#"
_MOST_ABREAST, _SYMBOL_WIDTH = 5, 0.6  # The width is in units of the type's size.


class Signs:
    """Curves are added as they are drawn. Then the signs are assigned for the legend, and drawn in each panel."""

    def __init__(self) -> None:
        self._curves: dict[tuple[str, str], list[tuple[str, Line2D]]] = {}
        self._of_line: dict[Line2D, str] = {}

    def add(self, agent: str, risk: str, words: str, line: Line2D) -> None:
        """Note the curve of an agent of which `words` hold under this measure."""
        self._curves.setdefault((agent, words), []).append((risk, line))

    def assign(self, look: Look, risks: set[str], *, distinct: bool) -> dict[str, list[tuple[str, str]]]:
        """Each agent's signs and their meanings. If they must be `distinct`, a further meaning repeats its symbol."""
        signs, uses, found = dict[str, str](), Counter[str](), dict[str, list[tuple[str, str]]]()
        for (agent, words), curves in self._curves.items():
            text, symbol = plain(look, words), _SYMBOLS.get(words, _OTHER)
            if set(where := dict(curves)) != risks:
                text = f"under {', '.join(renamed(look, risk) for risk in where)}: {text}"
            uses[symbol] += text not in signs
            sign = signs.setdefault(text, symbol * (uses[symbol] if distinct else 1))
            found.setdefault(agent, []).append((sign, text))
            self._of_line |= {line: sign for _, line in curves}
        return found

    def draw(self, ax: Axes, size: float, inches: float) -> None:
        """Write signs of this size after the curves of a panel so high. Those that would overlap stand side by side."""
        placed: list[tuple[float, float]] = []  # The height of each sign, and where it ends, in points.
        ax.autoscale_view()
        for line in filter(self._of_line.__contains__, ax.lines):
            points, sign = np.asarray(line.get_xydata()), self._of_line[line]
            for end in points[np.isfinite(points).all(1)][-1:]:
                height = 72 * inches * (ax.transScale + ax.transLimits).transform(end)[1]
                start = max((right for other, right in placed if abs(other - height) < size), default=0)
                if start < _MOST_ABREAST * _SYMBOL_WIDTH * size:  # In a denser crowd, the legend alone has the sign.
                    placed.append((height, start + len(sign) * _SYMBOL_WIDTH * size))
                    clear = 1 + max(each.get_markersize() for each in ax.lines) / 2  # A ring may be around the point.
                    font: dict[str, Any] = {"color": line.get_color(), "fontsize": size, "fontweight": "bold"}
                    ax.annotate(sign, tuple(end), (clear + start, 0), textcoords="offset points", va="center", **font)
