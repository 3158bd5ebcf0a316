"""Risk measures by name, as commands and configuration files write them."""

from collections.abc import Callable
from typing import NamedTuple

from rsjax.core import InputError, unknown
from rsjax.risk.base import RiskMeasure
from rsjax.risk.custom import OCE, ExpectedUtility, Functional, Spectral
from rsjax.risk.entropic import Entropic, EVaR
from rsjax.risk.spectral import CVaR, CVaRMixture, ExponentialSpectral, Mean, MeanCVaR, PowerSpectral, VaR, Wang


class _Form(NamedTuple):
    make: Callable[..., RiskMeasure]
    parameters: str
    example: str
    meaning: str


_FORMS = {
    "mean": _Form(Mean, "", "", "the expected return"),
    "cvar": _Form(CVaR, "TAU", "0.1", "the mean of the worst TAU of the returns"),
    "mean-cvar": _Form(MeanCVaR, "TAU,WEIGHT", "0.1,0.5", "WEIGHT on the CVaR at TAU, the rest on the mean"),
    "cvar-mix": _Form(CVaRMixture, "TAU=WEIGHT,...", "0.1=0.7,0.5=0.3", "a mixture of CVaRs; the weights sum to 1"),
    "power": _Form(PowerSpectral, "K", "3", "spectral: the expected worst of K episodes, K at least 1"),
    "exponential": _Form(ExponentialSpectral, "RATE", "5", "spectral: quantile u weighs exp(-RATE u)"),
    "wang": _Form(Wang, "SHIFT", "0.75", "spectral: Wang's transform"),
    "entropic": _Form(Entropic, "AVERSION", "0.5", "exponential utility; a negative aversion seeks risk"),
    "evar": _Form(EVaR, "TAU", "0.1", "entropic value at risk, a cautious bound on the CVaR at TAU"),
    "var": _Form(VaR, "TAU", "0.1", "value at risk: the upper TAU-quantile"),
}
_IN_PYTHON = {measure.kind: measure.__name__ for measure in (OCE, ExpectedUtility, Functional, Spectral)}

SPECS = {
    f"{name}:{form.parameters}".rstrip(":"): form.meaning + f" ({name}:{form.example})" * bool(form.example)
    for name, form in _FORMS.items()
}
"""Each form of SPEC, and what it means."""


def parse(spec: str | RiskMeasure) -> RiskMeasure:
    """The measure that a SPEC names. A measure is returned as it is.

    >>> parse("cvar-mix:0.1=0.7,0.5=0.3").describe()
    '0.7 × the mean of the worst 10% + 0.3 × the mean of the worst 50%'
    """
    if isinstance(spec, RiskMeasure):
        return spec
    if not isinstance(spec, str):
        raise InputError(f'risk is {spec!r}; give a measure such as risk.CVaR(0.1), or its SPEC, "cvar:0.1".')
    name, _, rest = (part.strip() for part in spec.lower().partition(":"))
    if name in _IN_PYTHON:
        raise InputError(
            f"risk is {spec!r}, which needs a function; in Python, pass risk.{_IN_PYTHON[name]}(function)."
        )
    if name not in _FORMS:
        raise unknown("risk measure", name, _FORMS)
    form = _FORMS[name]
    try:
        parameters = _numbers(rest, form.parameters)
    except ValueError:
        advice = f"{name}:{form.parameters}, such as {name}:{form.example}" if form.parameters else f"{name} alone"
        raise InputError(f"risk is {spec!r}; write {advice}.") from None
    try:
        return form.make(*parameters)
    except InputError as error:
        raise InputError(f"in risk {spec!r}, {error}") from None


def _numbers(text: str, pattern: str) -> list[float] | list[tuple[float, ...]]:
    """The constructor's arguments. Raises ValueError unless `text` has the form of `pattern`."""
    items = text.split(",") if text else []
    if "=" in pattern:
        taus, weights = zip(*(map(float, item.split("=")) for item in items), strict=True)
        return [taus, weights]
    return [float(item) for item, _ in zip(items, pattern.split(",") if pattern else [], strict=True)]
