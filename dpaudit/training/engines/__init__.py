"""Engines add up a chunk's gradients, each record's scaled by a function of its norm."""
