"""Results written out: a table in LaTeX, Markdown and HTML, and every run as CSV. Users' labels stay text in each."""

import dataclasses
import html
import itertools
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pylatexenc.latexencode import unicode_to_latex

from rsjax.analysis.results import (
    REGRET,
    at_most,
    mismatch,
    played,
    resolutions,
    rounding,
    run_variables,
    select,
    texts,
)
from rsjax.analysis.samples import NONE_PLAYED, warn_of_missing
from rsjax.core import InputError, RsjaxWarning
from rsjax.io.files import write_csv
from rsjax.sweep.results_file import (
    CHOSEN,
    REFERENCE_NAMES,
    REGRET_ERROR,
    ROUNDING_STEP,
    RUN_DIMENSIONS,
    TUNING,
    is_tuned,
)

_ROWS_AT_ONCE = 200_000
_PAGE_LINES = 34  # With a caption, these fit on a page of the article class. A float cannot break.
_NEEDS_A_PACKAGE = re.compile("[ÐðÞþĐđŊŋŉĄąĘęĮįŲų]|[^ -~À-žΑ-ΡΣ-Ωα-ωϵϕµ±−≤≥∞√·→²³°†–—‘’“”]")
# The standard fonts have other glyphs for the first three. A row's end would take the others as its arguments.
_LATEX = {"|": r"\textbar{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_FLOAT = r"""\begin{table}
\centering
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\caption{%s}
\smallskip
\begin{tabular}{l%s}
\toprule
%s
\bottomrule
\end{tabular}
\end{table}"""


class _Entry(NamedTuple):
    """What a table shows for one agent under one risk measure."""

    mean: float  # NaN if a run failed.
    error: float  # NaN if there is no interval.
    best: bool
    tied: bool
    remarks: list[str]

    def number(self, plus_minus: str, scaled: str) -> str:
        if not math.isfinite(self.mean):
            return str(self.mean).replace("nan", "NaN")
        shown, power = digits(self.mean, self.error)
        text = plus_minus.join(shown)
        return scaled.format(f"({text})" if shown[1:] else text, power) if power else text

    def text(self, escape: Callable[[str], str], bold: str, aside: str) -> str:
        text = (bold if self.best else "{}").format(self.number(" ± ", "{}e{}")) + " †" * self.tied
        return text + (aside.format(escape("; ".join(self.remarks))) if self.remarks else "")

    def latex(self) -> str:
        text = self.number(r" \pm ", r"{} \times 10^{{{}}}")
        if math.isfinite(self.mean):
            text = rf"{{\boldmath${text}$}}" if self.best else f"${text}$" + r"$^\dagger$" * self.tied
        lines = r"\\[-3pt]".join([text, *(rf"{{\scriptsize {latex_text(remark)}}}" for remark in self.remarks)])
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{lines}\end{{tabular}}" if self.remarks else text


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `table` returns. A notebook shows it as a table, and `print` as Markdown.

    Attributes:
        frame: The rows of `summary`, with three more columns. `best` marks the best mean of each problem and risk
            measure, `p_value` is the corrected p-value against that agent, and `tied` marks the other agents that the
            test does not find worse. A margin within the two agents' `regret_error` has a p-value of 1. Then no agent
            is `best`, and the one with the best mean is `tied` too.
        caption: What the numbers and the marks mean, as plain text.
    """

    frame: pd.DataFrame
    caption: str

    def to_latex(self) -> str:
        """A `table` environment that needs no package. A long table goes on in further ones."""
        header, pages, used = self._header(), [list[str]()], 0
        for heading, agents in self._blocks().items():
            title = rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"
            opening = [r"\midrule", *[title] * bool(heading)]
            heights = [1 + max(len(entry.remarks) for entry in entries if entry) for entries in agents.values()]
            for row, ((agent, entries), height) in enumerate(zip(agents.items(), heights, strict=True)):
                if used and used + (height if row else sum(heights)) > _PAGE_LINES:
                    pages, used = [*pages, []], 0
                if not row or not used:
                    pages[-1], used = pages[-1] + opening, used + len(opening)
                line = " & ".join([latex_text(agent), *(entry.latex() if entry else "--" for entry in entries)])
                pages[-1] += [rf"{line} \\", *[r"\noalign{\smallskip}"] * (height > 1)]
                used += height
        captions = [latex_text(self.caption), *["The previous table, continued."] * (len(pages) - 1)]
        bodies = ("\n".join([" & ".join(map(latex_text, header)) + r" \\", *rows]) for rows in pages)
        return "\n".join(_FLOAT % parts for parts in zip(captions, itertools.repeat("r" * (len(header) - 1)), bodies))

    def to_markdown(self) -> str:
        """The caption, and a Markdown table for each problem."""
        parts = [_markdown_text(self.caption)]
        for heading, agents in self._blocks().items():
            rows = [list(map(_markdown_text, self._header())), *_rows(agents, _markdown_text, "**{}**", " ({})")]
            widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
            rows.insert(1, ["-" * width for width in widths])
            lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
            parts += [f"**{_markdown_text(heading)}**"] * bool(heading) + ["\n".join(lines)]
        return "\n\n".join(parts)

    __repr__ = to_markdown

    def _repr_html_(self) -> str:
        """A table in which a notebook does not look for mathematics."""
        rows = ["".join(f"<th>{html.escape(name)}</th>" for name in self._header())]
        for heading, agents in self._blocks().items():
            if heading:
                rows.append(f'<th colspan="{len(self._header())}" style="text-align:left">{html.escape(heading)}</th>')
            for row in _rows(agents, html.escape, "<b>{}</b>", "<br><small>{}</small>"):
                rows.append("".join(f"<td>{text}</td>" for text in row))
        body, caption = "\n".join(f"<tr>{row}</tr>" for row in rows), html.escape(self.caption)
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>\n{body}\n</table><p>{caption}</p></div>'

    def _header(self) -> list[str]:
        return ["agent", *self.frame.risk.unique()]

    def _blocks(self) -> dict[str, dict[str, list[_Entry | None]]]:
        """By problem and agent, the entry under each risk measure. A lone problem has no heading."""
        risks, most, headed = self._header()[1:], int(self.frame.samples.max()), self.frame.problem.nunique() > 1
        blocks: dict[str, dict[str, list[_Entry | None]]] = {}
        for row in self.frame.to_dict("records"):
            error = f"regret error ≤ {at_most(row[REGRET_ERROR])}" if row.get(REGRET_ERROR, 0) > 0 else ""
            remarks = filter(
                None, [error, row.get(CHOSEN), row["note"], f"n = {row['samples']:,}" * (row["samples"] < most)]
            )
            entry = _Entry(
                row["mean"], (row["high"] - row["low"]) / 2, row["best"], row["tied"] and most > 1, [*remarks]
            )
            line = blocks.setdefault(row["problem"] if headed else "", {}).setdefault(row["agent"], [None] * len(risks))
            line[risks.index(row["risk"])] = entry
        return blocks


def _rows(agents: dict[str, list[_Entry | None]], escape: Callable[[str], str], *styles: str) -> Iterator[list[str]]:
    for agent, entries in agents.items():
        yield [escape(agent), *(entry.text(escape, *styles) if entry else "–" for entry in entries)]


def digits(mean: float, error: float) -> tuple[list[str], int]:
    """The error to two significant digits and the mean to as many decimals, and the power of ten that they share.

    Whole digits are all kept. With no error, or one that is only rounding, the mean has four significant digits.

    >>> digits(123.456, 7.89), digits(0.000012341, 0.00000052)
    ((['123.5', '7.9'], 0), (['1.234', '0.052'], -5))
    """
    exact = not error > 1e-7 * abs(mean)
    size = _exponent(abs(mean) if exact else max(abs(mean), error), 4)
    power = 0 if -4 < size < 7 else size
    decimals = max(0, power + (3 - size if exact else 1 - _exponent(error, 2)))
    shown = [f"{value / 10.0**power:z.{decimals}f}" for value in (mean, error)]
    if exact:
        shown = [shown[0].rstrip("0").rstrip(".") if decimals else shown[0], *["0"] * (not math.isnan(error))]
    return shown, power


def _exponent(value: float, significant: int) -> int:
    return int(f"{value:.{significant - 1}e}".partition("e")[2])


def latex_text(text: str) -> str:
    r"""Text that pdflatex prints as it is, with no package. A character that its fonts lack is shown by its code.

    >>> print(latex_text("a_b τ"))
    a\_b \ensuremath{\tau}
    """

    def by_code(match: re.Match[str]) -> str:
        code = f"U+{ord(match[0]):04X}"
        warnings.warn(f"LaTeX's standard fonts lack {match[0]!r}, so the table shows {code}.", RsjaxWarning, 2)
        return f"<{code}>"

    text = _NEEDS_A_PACKAGE.sub(by_code, re.sub(r"\s", " ", unicodedata.normalize("NFC", text)))
    escaped = "".join(_LATEX.get(sign) or unicode_to_latex(sign) for sign in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Doubled, these would be set as one glyph.


def _markdown_text(text: str) -> str:
    """Text on one line, in which Markdown finds no markup."""
    return re.sub(r"([\\`*_\[\]<>|#$~^&])", r"\\\1", " ".join(text.split()))


def export_csv(results: xr.Dataset, path: str | Path, *, overwrite: bool = False) -> None:
    """Write one row for each run and recorded episode, with a column for each variable. It streams from disk.

    Further columns hold what the agent `optimised`, a `note` if that is not the row's risk measure, the settings
    `chosen` by tuning, and the coordinates of the agent and the problem. Labels stay text when a spreadsheet opens the
    file. Runs that combined results lack are left out with a warning.

    `regret_error` follows the regret unless it is 0 throughout, and is empty where there is no bound. If some problem
    was rounded there is a column `rounding_step`, and the `note` of that problem's rows says so.
    """
    grid = select(results, REGRET)
    if not (exists := played(grid)).any():
        raise InputError(NONE_PLAYED)
    warn_of_missing(results, exists, "runs")
    at_once, steps = max(1, _ROWS_AT_ONCE // grid.sizes["episode"]), resolutions(results, grid.problem.values)
    seeds = [slice(first, first + at_once) for first in range(0, grid.sizes["seed"], at_once)]
    blocks = [(*cell, part) for cell in np.ndindex(grid.shape[:3]) for part in seeds if exists.values[cell][part].any()]
    variables = {name: select(results, name).variable for name in run_variables(results)}
    errors = variables.pop(REGRET_ERROR, None)
    if errors is not None and any((errors[at].values > 0).any() for at in blocks):
        variables = {REGRET: grid.variable, REGRET_ERROR: errors, **variables}

    def frame(at: tuple[int | slice, ...]) -> pd.DataFrame:
        part, kept = grid[at], exists.values[at]
        seed, episode = np.meshgrid(part.seed.values[kept], part.episode, indexing="ij")
        labels = {name: part[name].item() for name in RUN_DIMENSIONS[:3]}
        columns = {**labels, "seed": seed.ravel(), "episode": episode.ravel()}
        columns |= {name: values[at].values[kept].ravel() for name, values in variables.items()}
        if REGRET_ERROR in columns:
            columns[REGRET_ERROR] = np.where(np.isinf(columns[REGRET_ERROR]), np.nan, columns[REGRET_ERROR])
        if steps:
            columns[ROUNDING_STEP] = steps.get(labels["problem"], np.nan)
        for name, value in _further_columns(results, part, labels):
            columns[name + "_" * (name in columns)] = value  # A user's diagnostic may have the name, and keeps it.
        return pd.DataFrame(columns)

    write_csv(path, map(frame, blocks), overwrite=overwrite)


def _further_columns(results: xr.Dataset, cell: xr.DataArray, labels: dict[str, str]) -> Iterator[tuple[str, object]]:
    yield "optimised", "".join(texts(results, "optimised", **labels)) or "unknown"
    notes = mismatch(results, labels["agent"], labels["risk"]), rounding(results, [labels["problem"]])
    yield "note", "; ".join(filter(None, notes))
    if is_tuned(results):
        yield CHOSEN, "".join(texts(results, CHOSEN, **labels))
    for name, value in cell.coords.items():
        if not value.ndim and name not in (*RUN_DIMENSIONS, *REFERENCE_NAMES) and not str(name).startswith(TUNING):
            yield str(name), value.item()
