# MOVED
from rsjax.analysis.results import *
