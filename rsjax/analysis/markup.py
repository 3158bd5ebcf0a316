"""A table's cells in LaTeX, Markdown and HTML. Users' labels stay text in each."""

import dataclasses
import html
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rsjax.core import RsjaxWarning

_PAGE_LINES = 34  # With a caption, these fit on a page of the article class. A float cannot break.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "_%&#${}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After the end of a row, these would be read as its arguments.
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}",
    "–": r"\textendash{}", "—": r"\textemdash{}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}",
    "ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "æ": r"\ae{}", "Æ": r"\AE{}",
}  # fmt: skip
_MATHEMATICS = {
    **{sign: "\\" + unicodedata.name(sign).split()[-1].lower() for sign in "αβγδζηθικμνξπρστυχψω"},
    **{sign: "\\" + unicodedata.name(sign).split()[-1].title() for sign in "ΓΔΘΞΠΣΥΦΨΩ"},
    "λ": r"\lambda", "Λ": r"\Lambda", "ε": r"\varepsilon", "ϵ": r"\epsilon", "φ": r"\varphi", "ϕ": r"\phi",
    "µ": r"\mu", "±": r"\pm", "×": r"\times", "−": "-", "≤": r"\leq", "≥": r"\geq", "∞": r"\infty", "√": r"\surd",
    "·": r"\cdot", "→": r"\rightarrow", "²": "{}^2", "³": "{}^3", "°": r"{}^\circ", "†": r"\dagger",
}  # fmt: skip
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


class Cell(NamedTuple):
    """One agent under one risk measure."""

    mean: float  # NaN if a run failed.
    error: float  # NaN if there is no interval.
    best: bool
    tied: bool
    remarks: list[str]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A table before it has a format."""

    caption: str
    risks: list[str]
    blocks: dict[str, dict[str, list[Cell | None]]]  # By problem and agent. A lone block has no heading.

    def latex(self) -> str:
        """A float that needs no package, or several if one would not fit on a page."""
        pages, used = [list[str]()], 0
        for heading, agents in self._headed():
            title = rf"\multicolumn{{{len(self.risks) + 1}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"
            opening = [r"\midrule", *[title] * bool(heading)]
            heights = [1 + max(len(cell.remarks) for cell in cells if cell) for cells in agents.values()]
            for row, ((agent, cells), height) in enumerate(zip(agents.items(), heights, strict=True)):
                if used and used + (height if row else sum(heights)) > _PAGE_LINES:
                    pages, used = [*pages, []], 0
                if not row or not used:
                    pages[-1], used = pages[-1] + opening, used + len(opening)
                pages[-1].append(_latex_row([latex_text(agent), *map(_latex_cell, cells)]))
                pages[-1] += [r"\noalign{\smallskip}"] * (height > 1)
                used += height
        captions = [self.caption, *["The previous table, continued."] * (len(pages) - 1)]
        return "\n".join(map(self._float, captions, pages))

    def _float(self, caption: str, rows: list[str]) -> str:
        lines = [
            r"\begin{table}",
            r"\centering",
            # These are the rules of booktabs if it is loaded.
            "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")),
            rf"\caption{{{latex_text(caption)}}}",
            r"\smallskip",
            rf"\begin{{tabular}}{{l{'r' * len(self.risks)}}}",
            r"\toprule",
            _latex_row(["agent", *map(latex_text, self.risks)]),
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    def markdown(self) -> str:
        """The caption, and a pipe table for each block."""
        parts = [markdown_text(self.caption)]
        for heading, agents in self._headed():
            rows = [["agent", *map(markdown_text, self.risks)]]
            for agent, cells in agents.items():
                rows.append([markdown_text(agent), *(_cell(cell, markdown_text, "**{}**", " ({})") for cell in cells)])
            widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
            rows.insert(1, ["-" * width for width in widths])
            lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
            parts += [f"**{markdown_text(heading)}**"] * bool(heading) + ["\n".join(lines)]
        return "\n\n".join(parts)

    def html(self) -> str:
        """A table in which a notebook does not look for mathematics."""
        rows = ["".join(f"<th>{html.escape(name)}</th>" for name in ["agent", *self.risks])]
        for heading, agents in self._headed():
            if heading:
                rows.append(f'<th colspan="{len(self.risks) + 1}" style="text-align:left">{html.escape(heading)}</th>')
            for agent, cells in agents.items():
                shown = (_cell(cell, html.escape, "<b>{}</b>", "<br><small>{}</small>") for cell in cells)
                rows.append("".join(f"<td>{text}</td>" for text in [html.escape(agent), *shown]))
        body, caption = "\n".join(f"<tr>{row}</tr>" for row in rows), html.escape(self.caption)
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>\n{body}\n</table><p>{caption}</p></div>'

    def _headed(self) -> Iterator[tuple[str, dict[str, list[Cell | None]]]]:
        return ((name if len(self.blocks) > 1 else "", agents) for name, agents in self.blocks.items())


def digits(mean: float, error: float) -> tuple[list[str], int]:
    """The error to two significant digits and the mean to the same place, and the power of ten that they share.

    Whole digits are all kept. With no error, or one that is only rounding, the mean has four significant digits.

    >>> digits(123.456, 7.89), digits(0.000012341, 0.00000052)
    ((['123.5', '7.9'], 0), (['1.234', '0.052'], -5))
    """
    exact = not error > 1e-7 * abs(mean)
    size = _exponent(abs(mean) if exact else max(abs(mean), error), 4)
    power = 0 if -4 < size < 7 else size
    places = max(0, power + (3 - size if exact else 1 - _exponent(error, 2)))
    shown = [f"{value / 10.0**power:z.{places}f}" for value in (mean, error)]
    if exact:
        shown = [shown[0].rstrip("0").rstrip(".") if places else shown[0], *["0"] * (not math.isnan(error))]
    return shown, power


def _exponent(value: float, significant: int) -> int:
    return int(f"{value:.{significant - 1}e}".partition("e")[2])


def _number(cell: Cell, plus_minus: str, scaled: str) -> str:
    if not math.isfinite(cell.mean):
        return str(cell.mean).replace("nan", "NaN")
    shown, power = digits(cell.mean, cell.error)
    text = plus_minus.join(shown)
    return scaled.format(f"({text})" if shown[1:] else text, power) if power else text


def _cell(cell: Cell | None, escape: Callable[[str], str], bold: str, aside: str) -> str:
    if cell is None:
        return "–"
    text = (bold if cell.best else "{}").format(_number(cell, " ± ", "{}e{}")) + " †" * cell.tied
    return text + (aside.format(escape("; ".join(cell.remarks))) if cell.remarks else "")


def _latex_cell(cell: Cell | None) -> str:
    if cell is None:
        return "--"
    text = _number(cell, r" \pm ", r"{} \times 10^{{{}}}")
    if math.isfinite(cell.mean):
        text = rf"{{\boldmath${text}$}}" if cell.best else f"${text}$" + r"$^\dagger$" * cell.tied
    if not cell.remarks:
        return text
    lines = r"\\[-3pt]".join([text, *(rf"{{\scriptsize {latex_text(remark)}}}" for remark in cell.remarks)])
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{lines}\end{{tabular}}"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def latex_text(text: str) -> str:
    r"""Text that pdflatex prints as it is, with no package. A character that its fonts lack is shown by its code.

    >>> print(latex_text("a_b τ"))
    a\_b \ensuremath{\tau}
    """
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(map(_latex_character, unicodedata.normalize("NFC", text))))


def _latex_character(sign: str) -> str:
    if sign in _LATEX:
        return _LATEX[sign]
    if sign in _MATHEMATICS:
        return rf"\ensuremath{{{_MATHEMATICS[sign]}}}"
    if sign.isspace() or (sign.isascii() and sign.isprintable()):
        return " " if sign.isspace() else sign
    parts = unicodedata.normalize("NFD", sign)
    if (letter := parts[0]).isascii() and letter.isalpha() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{letter}}}"
    code = f"U+{ord(sign):04X}"
    warnings.warn(f"LaTeX's standard fonts lack {sign!r}, so the table shows {code}.", RsjaxWarning, stacklevel=2)
    return rf"\textless{{}}{code}\textgreater{{}}"


def markdown_text(text: str) -> str:
    """Text on one line, in which Markdown finds no markup."""
    return re.sub(r"([\\`*_\[\]<>|#$~^&])", r"\\\1", " ".join(text.split()))
