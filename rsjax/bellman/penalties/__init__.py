"""Minimising the expected value of a penalty of the return. Most planners reduce their measure to this."""
