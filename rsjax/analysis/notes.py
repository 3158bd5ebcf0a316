# MOVED
from rsjax.analysis.tables import *
