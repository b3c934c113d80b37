"""Learning a model's preprocessing with noise, so that ε covers it."""
