"""Risk measures by name, as commands and configuration files write them."""

from rsjax.core.errors import InputError, unknown
from rsjax.risk.base import RiskMeasure
from rsjax.risk.cvar import CVaR, Mean
from rsjax.risk.entropic import Entropic

SPECS = {
    "mean": "the expected return",
    "cvar:TAU": "the mean of the worst TAU of the returns, such as cvar:0.1",
    "entropic:AVERSION": "the certainty equivalent of exponential utility; a negative aversion seeks risk",
}
"""Each form of SPEC, and what it means."""


def parse(spec: str | RiskMeasure) -> RiskMeasure:
    """The measure that a SPEC such as "cvar:0.1" names. A measure is returned as it is."""
    if isinstance(spec, RiskMeasure):
        return spec
    name, _, rest = str(spec).strip().lower().partition(":")
    kinds = {"mean": Mean, "cvar": CVaR, "entropic": Entropic}
    if name not in kinds:
        raise unknown("risk measure", name, kinds)
    try:
        return kinds[name](*map(float, rest.split(",") if rest else ()))
    except (TypeError, ValueError) as error:
        raise InputError(f"risk is {spec!r}: {error}") from None
