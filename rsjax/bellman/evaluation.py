# MOVED
# ruff: noqa
from rsjax.bellman.scoring import *
