"""Exact evaluation, the distributional Bellman operator, and the planners."""

from rsjax.bellman.evaluation import evaluate

__all__ = ["evaluate"]
