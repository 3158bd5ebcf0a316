# MOVED
# ruff: noqa
from rsjax.operators.host_push import *
