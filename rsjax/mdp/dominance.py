# MOVED
# ruff: noqa
from rsjax.mdp.reach import *
