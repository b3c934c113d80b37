"""Which records are most exposed? They are ranked with no model; the scores are not an ε."""
