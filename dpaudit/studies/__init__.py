"""Questions that need many runs, a folder each, and the public data and pre-training that they share."""
