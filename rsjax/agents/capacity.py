# MOVED
# ruff: noqa
from rsjax.agents.linear import *
