"""Measuring text, and breaking it into lines that fit."""

import re
from typing import Any

from matplotlib.text import Text

# A word ends after a space, before a name's settings, or between them.
# A formula, an escaped dollar and "1 to 2" stay whole.
_FORMULA = r"\\\$|\$(?:\\.|[^$\\])*\$|"
_BREAK = re.compile(r"(?<!\d to) (?!to [−\d])|,(?=[^\W\d])|\w(?=\[)")
_SLACK = 0.96  # Hinting makes a text's width depend a little on the resolution.


def inches(artist: Any) -> tuple[float, float]:
    """The width and the height of an artist."""
    box = artist.get_window_extent()
    return box.width / artist.figure.dpi, box.height / artist.figure.dpi


def wrap(text: Text, room: float, indent: str = "") -> None:
    """Break a text's lines so that each is at most `room` inches long. Lines that continue begin with `indent`."""
    along, lines = int(text.get_rotation() == 90), []

    def fits(line: str) -> bool:
        text.set_text(line.rstrip())
        return inches(text)[along] <= _SLACK * room

    for paragraph in text.get_text().split("\n"):
        lines.append("")
        for word in [[paragraph]] if fits(paragraph) else _words(paragraph, text.get_parse_math()):
            for piece in ["".join(word)] if fits(indent + "".join(word)) else word:
                if lines[-1].strip() and not fits(lines[-1] + piece):
                    lines.append(indent)
                lines[-1] += piece
    text.set_text("\n".join(line.rstrip() for line in lines))


def _words(line: str, math: bool) -> list[list[str]]:
    """Each word, as the smallest pieces into which it may be cut."""
    words: list[list[str]] = [[]]
    for piece in re.finditer(_FORMULA * math + ".", line):
        words[-1].append(piece[0])
        if _BREAK.match(line, piece.start()):
            words.append([])
    return words
