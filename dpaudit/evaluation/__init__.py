"""Model and data to a per-example table, and that table to slices. Only `predict` imports torch."""
