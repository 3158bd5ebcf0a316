"""Phase 3 of a sweep: play the blocks' episodes, on this machine or on others."""
