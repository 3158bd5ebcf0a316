# MOVED
# ruff: noqa
from rsjax.hypotheses.greedy import *
