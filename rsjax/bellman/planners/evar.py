# MOVED
# ruff: noqa
from rsjax.bellman.planners.entropic import *
