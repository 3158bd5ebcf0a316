# MOVED
# ruff: noqa
from rsjax.bellman.planners.thresholds import *
