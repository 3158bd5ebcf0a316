# MOVED
# ruff: noqa
from rsjax.envs import PROBLEMS
