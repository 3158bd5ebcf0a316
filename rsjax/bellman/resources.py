# MOVED
# ruff: noqa
from rsjax.bellman.planners.base import *
