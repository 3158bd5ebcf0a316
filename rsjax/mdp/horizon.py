# MOVED
# ruff: noqa
from rsjax.mdp.model import *
