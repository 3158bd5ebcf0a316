# MOVED
# ruff: noqa
from rsjax.agents.neural.network import *
