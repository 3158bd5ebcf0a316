# MOVED
# ruff: noqa
from rsjax.agents.confidence.base import *
