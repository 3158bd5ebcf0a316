# MOVED
from rsjax.sweep.trial import *
