# MOVED
# ruff: noqa
from rsjax.bellman.planners import *
