# MOVED
# ruff: noqa
from rsjax.agents.confidence.values import *
