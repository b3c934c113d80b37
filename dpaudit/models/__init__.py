"""Architectures, their preprocessing, and other people's models."""
