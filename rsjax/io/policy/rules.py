# MOVED
# ruff: noqa
from rsjax.io.policy_rules import *
