"""Readers and writers of users' problems and policies."""

from rsjax.io.actor import Actor
from rsjax.io.markov import markov_policy
from rsjax.io.policies import load_policy, save_policy
from rsjax.io.sources import load, load_models
from rsjax.io.tables import export_policy, policy_table

__all__ = [
    "Actor",
    "export_policy",
    "load",
    "load_models",
    "load_policy",
    "markov_policy",
    "policy_table",
    "save_policy",
]
