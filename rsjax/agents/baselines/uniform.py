# MOVED
# ruff: noqa
from rsjax.agents.uniform import *
