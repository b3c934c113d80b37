"""Is the claimed ε believable? One training run with canaries gives a lower bound on the true ε."""
