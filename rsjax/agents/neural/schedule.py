# MOVED
# ruff: noqa
from rsjax.agents.neural.agent import *
