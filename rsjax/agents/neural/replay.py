# MOVED
# ruff: noqa
from rsjax.agents.neural.experience import *
