# MOVED
# ruff: noqa
from rsjax.envs.classic import *
from rsjax.envs.generated import *
