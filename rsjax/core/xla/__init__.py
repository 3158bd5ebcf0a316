"""Advice to the XLA compiler. Nothing here changes a value: it changes how fast, and in what space, it is computed."""
