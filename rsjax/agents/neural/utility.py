# MOVED
# ruff: noqa
from rsjax.agents.neural.policy import *
