# MOVED
from rsjax.referee.base import *
