"""Advice to the XLA compiler. Nothing here changes a value: it changes how fast the value is computed."""
