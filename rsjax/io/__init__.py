"""Readers and writers of users' problems and policies."""

from rsjax.io.sources import load, load_models

__all__ = ["load", "load_models"]
