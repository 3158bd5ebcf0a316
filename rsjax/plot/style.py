# MOVED
from rsjax.plot.look import *
