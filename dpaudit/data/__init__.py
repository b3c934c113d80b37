"""Users' files in, arrays out. Nothing here imports torch."""
