# MOVED
# ruff: noqa
from rsjax.operators.markov import *
