"""Phase 2 of a sweep: do the work that no seed changes, and group the runs into blocks that fit the machine."""
