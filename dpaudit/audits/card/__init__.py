"""The statement that a privacy officer needs."""
