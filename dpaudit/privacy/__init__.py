"""The privacy plan, its accounting, and the randomness that it relies on."""
