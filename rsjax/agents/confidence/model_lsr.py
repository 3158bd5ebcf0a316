# MOVED
# ruff: noqa
from rsjax.agents.confidence.models import *
