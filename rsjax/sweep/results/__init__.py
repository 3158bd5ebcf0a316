"""Phase 5 of a sweep: gather the finished blocks into the results and the final policies."""
