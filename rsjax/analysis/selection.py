# MOVED
from rsjax.analysis.combining import *
from rsjax.analysis.results import *
