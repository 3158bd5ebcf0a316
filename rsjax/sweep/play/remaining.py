# MOVED
# ruff: noqa
from rsjax.sweep.playing import *
from rsjax.sweep import playing as _new
def play(folder, sweep, found, options, workers): return _new.play(found, sweep.request.points, folder, options, workers)
