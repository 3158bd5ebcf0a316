"""New figures, and saving them as a publisher asks: with TrueType fonts, and at their own size."""

import os
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from rsjax.core import InputError, check_number, unknown
from rsjax.io.files import replacing, writing

FORMATS = (".png", ".pdf", ".svg")
_FOR_PRINT: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "savefig.bbox": "standard"}


class PrintFigure(Figure):
    """A figure whose `savefig` embeds TrueType fonts and keeps its size, whatever the user's rcParams say."""

    def savefig(self, fname: Any, **options: Any) -> None:
        # PdfPages writes its fonts when it closes. They would not match pages that were drawn for another type.
        with mpl.rc_context({} if isinstance(fname, PdfPages) else _FOR_PRINT):
            super().savefig(fname, **options)


def new_figure(width: float, height: float) -> Figure:
    """An empty figure of this size in inches, which pyplot can show."""
    return plt.figure(figsize=(width, height), layout="constrained", FigureClass=PrintFigure)


def save(picture: Any, path: str | os.PathLike[str], *, dpi: float = 300, overwrite: bool = False) -> None:
    """Write a figure at exactly its size. A PDF gets TrueType (Type 42) fonts, and rcParams stay as they were.

    Args:
        picture: What a function of `rsjax.plot` returned, or any axes or figure.
        path: A .png, .pdf or .svg file.
        dpi: The dots per inch of a PNG.
        overwrite: Whether to replace a file that exists.
    """
    holder = next(iter(np.ravel(picture)), None)
    if not isinstance(figure := getattr(getattr(holder, "figure", None), "figure", None), Figure):
        raise InputError(f"picture is a {type(picture).__name__}; give a figure, or the axes that a plot returned.")
    check_number("dpi", dpi, at_least=10, at_most=1200)
    with writing(path, overwrite) as target:
        check_format(target.suffix)
        with replacing(target) as scratch, mpl.rc_context(_FOR_PRINT):
            figure.savefig(scratch, dpi=dpi)


def check_format(suffix: str) -> None:
    """Require the ending of a file that `save` can write."""
    if suffix.lower() not in FORMATS:
        raise unknown("picture format", suffix, FORMATS)
