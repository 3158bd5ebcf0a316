# MOVED
# ruff: noqa
from rsjax.agents.counting import *
