# MOVED
# ruff: noqa
from rsjax.bellman.planners.search import *
