"""Problems with no horizon: discounted for ever, or played until a terminal state."""
