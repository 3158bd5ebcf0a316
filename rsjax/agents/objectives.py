# MOVED
# ruff: noqa
from rsjax.agents.protocol import *
