# MOVED
# ruff: noqa
from rsjax.agents import KINDS
