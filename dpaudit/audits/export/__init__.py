"""Making a release from a stored model."""
