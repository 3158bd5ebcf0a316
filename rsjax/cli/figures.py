"""OLD: use rsjax.cli.reports."""

from rsjax.cli.reports import plot

__all__ = ["plot"]
