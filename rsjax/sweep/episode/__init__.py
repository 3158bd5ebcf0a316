"""One run's episodes as pure functions, and the compiled program that plays a block of runs."""
