# MOVED
# ruff: noqa
from rsjax.sweep.arguments import *
from rsjax.sweep.grids import Agents
