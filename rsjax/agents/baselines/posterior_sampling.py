# MOVED
# ruff: noqa
from rsjax.agents.posterior_sampling import *
