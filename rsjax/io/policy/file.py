# MOVED
# ruff: noqa
from rsjax.io.policy_file import *
