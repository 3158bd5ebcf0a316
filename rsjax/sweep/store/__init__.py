"""Phase 4 of a sweep: keep each block's progress in the sweep's folder, so that it can be resumed."""
