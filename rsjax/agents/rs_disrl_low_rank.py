# MOVED
# ruff: noqa
from rsjax.agents.rs_disrl_m import *
