# MOVED
# ruff: noqa
from rsjax.bellman.planners.penalties import *
