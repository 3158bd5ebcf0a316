# MOVED
from rsjax.plot.layout import *
