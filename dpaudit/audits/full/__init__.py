"""Everything that applies, in one report."""
