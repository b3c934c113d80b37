"""The ledger of what was spent, its accounting, other bounds, and the randomness that they rely on."""
