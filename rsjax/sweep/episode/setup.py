# MOVED
from rsjax.sweep.loop import *
from rsjax.referee.base import RunParameters
