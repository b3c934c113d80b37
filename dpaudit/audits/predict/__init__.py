"""Score new rows."""
