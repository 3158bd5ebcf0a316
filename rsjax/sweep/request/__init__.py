"""Phase 1 of a sweep: check the user's arguments."""
