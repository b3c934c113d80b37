"""`explain`: which part of each slice's cost is due to clipping, and which to noise."""
