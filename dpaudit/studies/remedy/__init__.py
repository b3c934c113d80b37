"""`remedy`: which recipe serves a goal best at the same ε."""
